//! Messages from a client to a server.

use bytes::BufMut;

use super::{Fields, Malformed, Tag, put_frame, put_str};

pub const BIND: Tag = Tag(b'B');
pub const CLOSE: Tag = Tag(b'C');
pub const COPY_DATA: Tag = Tag(b'd');
pub const COPY_DONE: Tag = Tag(b'c');
pub const COPY_FAIL: Tag = Tag(b'f');
pub const DESCRIBE: Tag = Tag(b'D');
pub const EXECUTE: Tag = Tag(b'E');
pub const FLUSH: Tag = Tag(b'H');
pub const FUNCTION_CALL: Tag = Tag(b'F');
pub const PARSE: Tag = Tag(b'P');
pub const PASSWORD: Tag = Tag(b'p');
pub const QUERY: Tag = Tag(b'Q');
pub const SYNC: Tag = Tag(b'S');
pub const TERMINATE: Tag = Tag(b'X');

/// The body of a Parse.
#[derive(Clone, Copy, Debug)]
pub struct Parse<'a> {
    pub name: &'a [u8],
    pub text: &'a [u8],
    /// The count and the OIDs of the parameter types, laid out as in a ParameterDescription.
    pub types: &'a [u8],
}

impl<'a> Parse<'a> {
    /// Leaves the parameter types to the server.
    pub const NO_TYPES: &'static [u8] = &[0, 0];

    pub fn read(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(body);
        Ok(Self { name: fields.str()?, text: fields.str()?, types: fields.0 })
    }

    pub fn put(self, out: &mut Vec<u8>) {
        put_frame(out, PARSE, |body| {
            put_str(body, self.name);
            put_str(body, self.text);
            body.put_slice(self.types);
        });
    }
}

/// The body of a Bind, or the start of one.
#[derive(Clone, Copy, Debug)]
pub struct Bind<'a> {
    pub portal: &'a [u8],
    pub statement: &'a [u8],
    /// The formats and values of the parameters, and the formats of the result.
    pub arguments: &'a [u8],
}

/// One parameter of a Bind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument<'a> {
    Null,
    Text(&'a [u8]),
    Binary(&'a [u8]),
}

impl<'a> Bind<'a> {
    pub fn read(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(body);
        Ok(Self { portal: fields.str()?, statement: fields.str()?, arguments: fields.0 })
    }

    /// The value of `$number`. One that the client left out reads as NULL, since Postgres will refuse the Bind.
    pub fn argument(&self, number: u16) -> Result<Argument<'a>, Malformed> {
        let index = usize::from(number.checked_sub(1).ok_or(Malformed)?);
        let mut fields = Fields(self.arguments);
        let format_count = usize::from(fields.u16()?);
        let formats = fields.take(2 * format_count)?;
        if number > fields.u16()? {
            return Ok(Argument::Null);
        }
        for _ in 0..index {
            fields.value()?;
        }
        let binary = formats.get(if format_count == 1 { 1 } else { 2 * index + 1 }) == Some(&1);
        Ok(match fields.value()? {
            None => Argument::Null,
            Some(value) if binary => Argument::Binary(value),
            Some(value) => Argument::Text(value),
        })
    }

    /// Appends the message. `missing` more bytes of its arguments must follow.
    pub fn put(self, out: &mut Vec<u8>, missing: usize) {
        self.put_names(out, missing);
        out.put_slice(self.arguments);
    }

    /// Appends the message up to its arguments.
    pub fn put_names(self, out: &mut Vec<u8>, missing: usize) {
        out.put_u8(BIND.0);
        out.put_u32((6 + self.portal.len() + self.statement.len() + self.arguments.len() + missing) as u32);
        put_str(out, self.portal);
        put_str(out, self.statement);
    }
}

/// What a Describe or a Close names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target<'a> {
    Statement(&'a [u8]),
    Portal(&'a [u8]),
}

impl<'a> Target<'a> {
    pub fn read(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(body);
        match fields.u8()? {
            b'S' => fields.str().map(Self::Statement),
            b'P' => fields.str().map(Self::Portal),
            _ => Err(Malformed),
        }
    }

    /// Appends a [`DESCRIBE`] or a [`CLOSE`].
    pub fn put(self, out: &mut Vec<u8>, tag: Tag) {
        let (kind, name) = match self {
            Self::Statement(name) => (b'S', name),
            Self::Portal(name) => (b'P', name),
        };
        put_frame(out, tag, |body| {
            body.put_u8(kind);
            put_str(body, name);
        });
    }
}

/// The format of every parameter and result column of one Bind.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    Text = 0,
    Binary = 1,
}

pub fn put_bind(out: &mut Vec<u8>, portal: &[u8], statement: &[u8], format: Format, values: &[Option<&[u8]>]) {
    put_frame(out, BIND, |body| {
        put_str(body, portal);
        put_str(body, statement);
        body.put_slice(&[0, 1, 0, format as u8]);
        super::backend::put_values(body, values);
        body.put_slice(&[0, 1, 0, format as u8]);
    });
}

pub fn put_execute(out: &mut Vec<u8>, portal: &[u8]) {
    put_frame(out, EXECUTE, |body| {
        put_str(body, portal);
        body.put_u32(0);
    });
}

pub fn put_query(out: &mut Vec<u8>, text: &[u8]) {
    put_frame(out, QUERY, |body| put_str(body, text));
}

/// Appends a message that has no body, such as [`SYNC`].
pub fn put_bare(out: &mut Vec<u8>, tag: Tag) {
    put_frame(out, tag, |_| {});
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::frames;

    #[test]
    fn arguments_are_found_by_number() {
        let mut bytes = Vec::new();
        put_bind(&mut bytes, b"p", b"s", Format::Binary, &[Some(b"a"), None, Some(b"c")]);
        let bind = Bind::read(frames(&bytes).next().unwrap().1).unwrap();
        assert_eq!((bind.portal, bind.statement), (&b"p"[..], &b"s"[..]));
        assert_eq!(bind.argument(2), Ok(Argument::Null));
        assert_eq!(bind.argument(3), Ok(Argument::Binary(b"c")));
        assert_eq!((bind.argument(0), bind.argument(4)), (Err(Malformed), Ok(Argument::Null)));

        let mut again = Vec::new();
        bind.put(&mut again, 0);
        assert_eq!(again, bytes);
    }
}
