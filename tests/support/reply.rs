//! What a server sends, kept as it arrived and decoded on request.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, PartialEq, Eq)]
pub struct Message {
    pub tag: u8,
    pub body: Vec<u8>,
}

impl Message {
    /// The values of a DataRow.
    pub fn values(&self) -> Vec<Option<&[u8]>> {
        let mut rest = &self.body[2..];
        let mut values = Vec::new();
        while let Some((size, tail)) = rest.split_first_chunk() {
            let size = usize::try_from(i32::from_be_bytes(*size)).ok();
            values.push(size.map(|size| &tail[..size]));
            rest = &tail[size.unwrap_or(0)..];
        }
        values
    }

    /// The strings that fill the body from `offset` on.
    pub fn strings(&self, offset: usize) -> Vec<String> {
        self.body[offset..].split_inclusive(|byte| *byte == 0).map(|part| text(&part[..part.len() - 1])).collect()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown = &self.body[..self.body.len().min(400)];
        write!(f, "{}({})", char::from(self.tag), shown.escape_ascii())
    }
}

/// An ErrorResponse or a NoticeResponse.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SqlError {
    pub fields: BTreeMap<char, String>,
}

impl SqlError {
    pub fn decode(message: &Message) -> Self {
        let strings = message.strings(0);
        let fields = strings.iter().filter_map(|field| Some((field.chars().next()?, field[1..].to_owned())));
        Self { fields: fields.collect() }
    }

    /// Empty if the field is absent.
    pub fn field(&self, kind: char) -> &str {
        self.fields.get(&kind).map_or("", String::as_str)
    }

    pub fn code(&self) -> &str {
        self.field('C')
    }

    pub fn severity(&self) -> &str {
        self.field('S')
    }

    pub fn message(&self) -> &str {
        self.field('M')
    }

    pub fn detail(&self) -> &str {
        self.field('D')
    }

    pub fn hint(&self) -> &str {
        self.field('H')
    }
}

impl fmt::Display for SqlError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}: {} {} {}", self.severity(), self.code(), self.message(), self.detail(), self.hint())
    }
}

/// Consecutive messages, usually up to a ReadyForQuery. As text, NULL reads `"NULL"`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    pub messages: Vec<Message>,
}

impl Reply {
    /// The tags in order, less notices, notifications and ParameterStatus: `"12DCZ"`.
    pub fn tags(&self) -> String {
        self.messages.iter().map(|message| char::from(message.tag)).filter(|tag| !"NAS".contains(*tag)).collect()
    }

    pub fn tagged(&self, tag: u8) -> impl DoubleEndedIterator<Item = &Message> {
        self.messages.iter().filter(move |message| message.tag == tag)
    }

    pub fn error(&self) -> Option<SqlError> {
        self.tagged(b'E').next().map(SqlError::decode)
    }

    pub fn notices(&self) -> Vec<SqlError> {
        self.tagged(b'N').map(SqlError::decode).collect()
    }

    /// Panics if there is an error.
    #[track_caller]
    pub fn ok(&self) -> &Self {
        if let Some(error) = self.error() {
            panic!("unexpected {error}");
        }
        self
    }

    pub fn rows(&self) -> Vec<Vec<String>> {
        let shown = |value: Option<&[u8]>| value.map_or_else(|| "NULL".to_owned(), text);
        self.tagged(b'D').map(|row| row.values().into_iter().map(shown).collect()).collect()
    }

    /// The rows, each by column name.
    pub fn records(&self) -> Vec<BTreeMap<String, String>> {
        let names: Vec<_> = self.columns().into_iter().map(|(name, _)| name).collect();
        self.rows().into_iter().map(|row| names.iter().cloned().zip(row).collect()).collect()
    }

    /// The name and type OID of each column in the last RowDescription.
    pub fn columns(&self) -> Vec<(String, u32)> {
        let mut rest = self.tagged(b'T').next_back().map_or(&[][..], |description| &description.body[2..]);
        let mut columns = Vec::new();
        while let Some(end) = rest.iter().position(|byte| *byte == 0) {
            columns.push((text(&rest[..end]), u32::from_be_bytes(rest[end + 7..end + 11].try_into().unwrap())));
            rest = &rest[end + 19..];
        }
        columns
    }

    /// The first column of the last row, or `""` if there is none. Panics if there is an error.
    #[track_caller]
    pub fn value(&self) -> String {
        self.ok().rows().pop().and_then(|row| row.into_iter().next()).unwrap_or_default()
    }

    /// The error's SQLSTATE if there is one, or else the [`value`](Self::value).
    pub fn outcome(&self) -> String {
        self.error().map_or_else(|| self.value(), |error| error.code().to_owned())
    }

    /// The tags of the CommandCompletes: `"INSERT 0 1"`.
    pub fn commands(&self) -> Vec<String> {
        self.tagged(b'C').flat_map(|message| message.strings(0)).collect()
    }

    /// The CopyData, joined.
    pub fn copied(&self) -> Vec<u8> {
        self.tagged(b'd').map(|message| message.body.as_slice()).collect::<Vec<_>>().concat()
    }

    /// The transaction status of the last ReadyForQuery: `I`, `T` or `E`.
    #[track_caller]
    pub fn status(&self) -> char {
        char::from(self.tagged(b'Z').next_back().expect("a ReadyForQuery").body[0])
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
