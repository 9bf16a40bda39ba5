//! Messages from a server to a client.

use bytes::BufMut;

use super::{Fields, Malformed, Tag, put_frame, put_str};

pub const AUTHENTICATION: Tag = Tag(b'R');
pub const BIND_COMPLETE: Tag = Tag(b'2');
pub const CLOSE_COMPLETE: Tag = Tag(b'3');
pub const COMMAND_COMPLETE: Tag = Tag(b'C');
pub const COPY_DATA: Tag = Tag(b'd');
pub const COPY_DONE: Tag = Tag(b'c');
pub const COPY_IN: Tag = Tag(b'G');
pub const COPY_OUT: Tag = Tag(b'H');
pub const DATA_ROW: Tag = Tag(b'D');
pub const EMPTY_QUERY: Tag = Tag(b'I');
pub const ERROR: Tag = Tag(b'E');
pub const FUNCTION_RESULT: Tag = Tag(b'V');
pub const KEY_DATA: Tag = Tag(b'K');
pub const NEGOTIATE_VERSION: Tag = Tag(b'v');
pub const NO_DATA: Tag = Tag(b'n');
pub const NOTICE: Tag = Tag(b'N');
pub const NOTIFICATION: Tag = Tag(b'A');
pub const PARAMETER_DESCRIPTION: Tag = Tag(b't');
pub const PARAMETER_STATUS: Tag = Tag(b'S');
pub const PARSE_COMPLETE: Tag = Tag(b'1');
pub const PORTAL_SUSPENDED: Tag = Tag(b's');
pub const READY: Tag = Tag(b'Z');
pub const ROW_DESCRIPTION: Tag = Tag(b'T');

/// The transaction status in a ReadyForQuery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    #[default]
    Idle = b'I',
    InTransaction = b'T',
    Failed = b'E',
}

impl Status {
    pub fn read(body: &[u8]) -> Result<Self, Malformed> {
        match body {
            b"I" => Ok(Self::Idle),
            b"T" => Ok(Self::InTransaction),
            b"E" => Ok(Self::Failed),
            _ => Err(Malformed),
        }
    }
}

pub fn put_ready(out: &mut Vec<u8>, status: Status) {
    out.put_slice(&[READY.0, 0, 0, 0, 5, status as u8]);
}

pub fn put_command_complete(out: &mut Vec<u8>, tag: &[u8]) {
    put_frame(out, COMMAND_COMPLETE, |body| put_str(body, tag));
}

/// The description and the one row, in text format, of a call of a function that returns `void`.
pub fn put_void_result(out: &mut Vec<u8>, function: &str) {
    const VOID: i32 = 2278;
    put_frame(out, ROW_DESCRIPTION, |out| {
        out.extend_from_slice(&1i16.to_be_bytes());
        out.extend_from_slice(function.as_bytes());
        // The name's end, and no table or column.
        out.extend_from_slice(&[0; 7]);
        out.extend_from_slice(&VOID.to_be_bytes());
        // Four bytes long, with no modifier.
        out.extend_from_slice(&[0, 4, 255, 255, 255, 255, 0, 0]);
    });
    put_frame(out, DATA_ROW, |out| put_values(out, &[Some(b"")]));
}

pub fn put_parameter_status(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    put_frame(out, PARAMETER_STATUS, |body| {
        put_str(body, name);
        put_str(body, value);
    });
}

/// The columns of a DataRow; `None` is SQL's NULL.
pub fn read_row(body: &[u8]) -> Result<Vec<Option<&[u8]>>, Malformed> {
    let mut fields = Fields(body);
    (0..fields.u16()?).map(|_| fields.value()).collect()
}

/// Appends a count and that many values, as in a DataRow or a Bind.
pub fn put_values(body: &mut Vec<u8>, values: &[Option<&[u8]>]) {
    body.put_u16(values.len() as u16);
    for value in values {
        body.put_i32(value.map_or(-1, |value| value.len() as i32));
        body.put_slice(value.unwrap_or_default());
    }
}
