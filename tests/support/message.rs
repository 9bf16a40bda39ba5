//! The messages that a client sends, as bytes. Written apart from pgpin's own, so that a mistake is not made twice.

/// A tagged message.
pub fn frame(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag], &*packet(body)].concat()
}

/// A message with no tag, as the first of a connection is.
pub fn packet(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

pub fn cstr(text: impl AsRef<[u8]>) -> Vec<u8> {
    [text.as_ref(), &[0]].concat()
}

/// A StartupMessage for protocol 3.`minor`.
pub fn startup(minor: u16, params: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> Vec<u8> {
    let pairs = params.iter().flat_map(|(name, value)| [cstr(name), cstr(value)].concat());
    packet(&[0, 3].into_iter().chain(minor.to_be_bytes()).chain(pairs).chain([0]).collect::<Vec<_>>())
}

pub fn ssl_request() -> Vec<u8> {
    packet(&80_877_103_u32.to_be_bytes())
}

/// `key` is the body of BackendKeyData.
pub fn cancel_request(key: &[u8]) -> Vec<u8> {
    packet(&[&80_877_102_u32.to_be_bytes(), key].concat())
}

pub fn query(sql: impl AsRef<[u8]>) -> Vec<u8> {
    frame(b'Q', &cstr(sql))
}

pub fn parse(name: &str, sql: impl AsRef<[u8]>) -> Vec<u8> {
    parse_typed(name, sql, &[])
}

pub fn parse_typed(name: &str, sql: impl AsRef<[u8]>, types: &[u32]) -> Vec<u8> {
    frame(b'P', &[cstr(name), cstr(sql), list(types, |oid| oid.to_be_bytes().to_vec())].concat())
}

/// A Bind with parameters and results in text.
pub fn bind(portal: &str, statement: &str, params: &[&str]) -> Vec<u8> {
    let params: Vec<_> = params.iter().map(|param| Some(param.as_bytes())).collect();
    bind_formats(portal, statement, &[], &params, &[])
}

pub fn bind_formats(
    portal: &str,
    statement: &str,
    formats: &[u16],
    params: &[Option<&[u8]>],
    results: &[u16],
) -> Vec<u8> {
    frame(b'B', &[cstr(portal), cstr(statement), codes(formats), list(params, value), codes(results)].concat())
}

pub fn describe_statement(name: &str) -> Vec<u8> {
    frame(b'D', &cstr(format!("S{name}")))
}

pub fn describe_portal(name: &str) -> Vec<u8> {
    frame(b'D', &cstr(format!("P{name}")))
}

/// `max_rows` of 0 means all.
pub fn execute(portal: &str, max_rows: u32) -> Vec<u8> {
    frame(b'E', &[cstr(portal), max_rows.to_be_bytes().to_vec()].concat())
}

/// Bind and Execute, on the unnamed portal.
pub fn run(statement: &str, params: &[&str]) -> Vec<u8> {
    [bind("", statement, params), execute("", 0)].concat()
}

/// Parse, Bind and Execute, all unnamed, with no Sync.
pub fn extended(sql: impl AsRef<[u8]>, params: &[&str]) -> Vec<u8> {
    [parse("", sql), run("", params)].concat()
}

pub fn close_statement(name: &str) -> Vec<u8> {
    frame(b'C', &cstr(format!("S{name}")))
}

pub fn close_portal(name: &str) -> Vec<u8> {
    frame(b'C', &cstr(format!("P{name}")))
}

/// A fast-path call with arguments and result in text.
pub fn function_call(oid: u32, arguments: &[&str]) -> Vec<u8> {
    let arguments = list(arguments, |argument| value(&Some(argument.as_bytes())));
    frame(b'F', &[oid.to_be_bytes().to_vec(), codes(&[]), arguments, vec![0, 0]].concat())
}

pub fn copy_data(data: impl AsRef<[u8]>) -> Vec<u8> {
    frame(b'd', data.as_ref())
}

pub fn copy_done() -> Vec<u8> {
    frame(b'c', &[])
}

pub fn copy_fail(reason: &str) -> Vec<u8> {
    frame(b'f', &cstr(reason))
}

pub fn sync() -> Vec<u8> {
    frame(b'S', &[])
}

pub fn flush() -> Vec<u8> {
    frame(b'H', &[])
}

pub fn terminate() -> Vec<u8> {
    frame(b'X', &[])
}

fn list<T>(items: &[T], encode: impl Fn(&T) -> Vec<u8>) -> Vec<u8> {
    let mut bytes = (items.len() as u16).to_be_bytes().to_vec();
    items.iter().for_each(|item| bytes.append(&mut encode(item)));
    bytes
}

fn codes(formats: &[u16]) -> Vec<u8> {
    list(formats, |format| format.to_be_bytes().to_vec())
}

fn value(value: &Option<&[u8]>) -> Vec<u8> {
    match *value {
        Some(bytes) => [&(bytes.len() as u32).to_be_bytes(), bytes].concat(),
        None => (-1_i32).to_be_bytes().to_vec(),
    }
}
