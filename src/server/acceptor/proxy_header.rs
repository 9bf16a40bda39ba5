//! The PROXY protocol's header, in which a load balancer names the client that it speaks for.

use std::net::SocketAddr;

use ppp::{v1, v2};

use crate::wire::Malformed;

const V1_MAX_LEN: usize = 107;
const V2_FIXED_LEN: usize = 16;
const V2_MAX_LEN: usize = 4096;

/// The client's address and the header's length, once all of the header has arrived. There is no address when the
/// balancer speaks for itself, as in a health check.
pub fn read(bytes: &[u8]) -> Result<Option<(Option<SocketAddr>, usize)>, Malformed> {
    let may_be = |prefix: &[u8]| bytes.iter().zip(prefix).all(|(found, expected)| found == expected);
    if may_be(v2::PROTOCOL_PREFIX) {
        read_binary(bytes)
    } else if may_be(v1::PROTOCOL_PREFIX.as_bytes()) {
        read_text(bytes)
    } else {
        Err(Malformed)
    }
}

fn read_binary(bytes: &[u8]) -> Result<Option<(Option<SocketAddr>, usize)>, Malformed> {
    let Some(&[.., high, low]) = bytes.first_chunk::<V2_FIXED_LEN>() else { return Ok(None) };
    let len = V2_FIXED_LEN + usize::from(u16::from_be_bytes([high, low]));
    if len > V2_MAX_LEN {
        return Err(Malformed);
    }
    let Some(bytes) = bytes.get(..len) else { return Ok(None) };
    let header = v2::Header::try_from(bytes).map_err(|_| Malformed)?;
    let source = match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(ends)) => Some((ends.source_address, ends.source_port).into()),
        (v2::Command::Proxy, v2::Addresses::IPv6(ends)) => Some((ends.source_address, ends.source_port).into()),
        _ => None,
    };
    Ok(Some((source, len)))
}

fn read_text(bytes: &[u8]) -> Result<Option<(Option<SocketAddr>, usize)>, Malformed> {
    let Some(end) = memchr::memchr(b'\n', &bytes[..bytes.len().min(V1_MAX_LEN)]) else {
        return if bytes.len() < V1_MAX_LEN { Ok(None) } else { Err(Malformed) };
    };
    let source = match v1::Header::try_from(&bytes[..=end]).map_err(|_| Malformed)?.addresses {
        v1::Addresses::Tcp4(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Tcp6(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Unknown => None,
    };
    Ok(Some((source, end + 1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_are_read_at_any_split() {
        let cases: [(&[u8], Option<&str>); 5] = [
            (b"PROXY TCP4 192.0.2.1 192.0.2.2 1000 6432\r\n", Some("192.0.2.1:1000")),
            (b"PROXY TCP6 2001:db8::1 ::1 1000 6432\r\n", Some("[2001:db8::1]:1000")),
            (b"PROXY UNKNOWN\r\n", None),
            (b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\x03\xe8\x19\x20", Some("192.0.2.1:1000")),
            (b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0", None),
        ];
        for (header, source) in cases {
            assert!((0..header.len()).all(|cut| read(&header[..cut]) == Ok(None)));
            let source = source.map(|source| source.parse().unwrap());
            assert_eq!(read(&[header, b"\0\0\0\x08"].concat()), Ok(Some((source, header.len()))));
        }
    }

    #[test]
    fn anything_else_is_malformed() {
        let endless = [&b"PROXY "[..], &[b'x'; V1_MAX_LEN]].concat();
        for bytes in [&b"\0"[..], b"PROXY TCP4 x y 1 2\r\n", b"\r\n\r\n\0\r\nQUIT\n\x21\x11\xff\xff", &endless] {
            assert_eq!(read(bytes), Err(Malformed), "{bytes:?}");
        }
    }
}
