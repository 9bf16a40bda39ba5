//! What a load balancer or a TLS peer says about who is connecting.

use pgpin::net::{check_host, common_name, end_point_hash};
use pgpin::server::acceptor::proxy_header;

pub fn proxy_header(bytes: &[u8]) {
    let Ok(Some((source, len))) = proxy_header::read(bytes) else { return };
    assert_eq!(proxy_header::read(&bytes[..len]), Ok(Some((source, len))));
    // However it is split, it is waited for.
    for end in [len / 2, len - 1] {
        assert_eq!(proxy_header::read(&bytes[..end]), Ok(None));
    }
}

pub fn certificate(bytes: &[u8]) {
    common_name(bytes);
    assert!(end_point_hash(bytes).is_none_or(|hash| hash.len() >= 32));
    for host in ["db.example.com", "192.0.2.1", "::1"] {
        _ = check_host(bytes, &host.try_into().unwrap());
    }
}
