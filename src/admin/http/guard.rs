//! What a request says about who sent it.

use std::net::{IpAddr, SocketAddr};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::uri::Authority;

#[derive(Clone, Copy)]
pub struct Caller {
    pub from: SocketAddr,
    pub tls: bool,
}

impl Caller {
    /// Whether a password that it sends stays off the network.
    pub fn is_private(self) -> bool {
        self.tls || self.from.ip().to_canonical().is_loopback()
    }
}

/// Whether the `Host` is one that no DNS server controls. Any other may be a web site that has pointed its own name at
/// the loopback address, to read this port through its visitor's browser.
pub fn names_this_machine(headers: &HeaderMap) -> bool {
    let authority = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

/// The user and password of RFC 7617.
pub fn basic_login(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let login = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let (user, password) = login.split_at(memchr::memchr(b':', &login)?);
    Some((String::from_utf8(user.to_vec()).ok()?, password[1..].to_vec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(name: hyper::header::HeaderName, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name, value.parse().unwrap())])
    }

    #[test]
    fn only_localhost_and_addresses_name_this_machine() {
        for host in ["localhost", "LocalHost:9930", "127.0.0.1:80", "[::1]:9930"] {
            assert!(names_this_machine(&headers(HOST, host)), "{host}");
        }
        for host in ["", "example.com:9930", "localhost.example.com", "127.0.0.1.example.com"] {
            assert!(!names_this_machine(&headers(HOST, host)), "{host}");
        }
        assert!(!names_this_machine(&HeaderMap::new()));
    }

    #[test]
    fn a_password_may_hold_colons() {
        let login =
            |scheme, text| basic_login(&headers(AUTHORIZATION, &format!("{scheme} {}", BASE64_STANDARD.encode(text))));
        assert_eq!(login("basic", "zoë:a:b"), Some(("zoë".into(), b"a:b".into())));
        assert_eq!((login("Bearer", "a:b"), login("Basic", "a")), (None, None));
    }
}
