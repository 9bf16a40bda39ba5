//! All that a client can send before it has logged in.

use std::num::NonZeroU32;
use std::sync::LazyLock;

use pgpin::auth::Scram;
use pgpin::auth::keys::Verifier;
use pgpin::auth::startup::{MAX_PACKET_LEN, Opening};
use pgpin::wire::Fields;

static VERIFIER: LazyLock<Verifier> = LazyLock::new(|| Verifier::derive(b"secret", b"salt", NonZeroU32::MIN));

pub fn run(data: &[u8]) {
    open(data);
    // The same bytes as the body of a packet of protocol 3.0.
    open(&[&(data.len() as u32 + 8).to_be_bytes()[..], &[0, 3, 0, 0], data].concat());

    // And as the two messages of SCRAM, with a NUL between them.
    let mut messages = Fields(data);
    let Ok(first) = messages.str() else { return };
    let initial = [b"SCRAM-SHA-256\0", &(first.len() as u32).to_be_bytes()[..], first].concat();
    if let Ok(challenge) = Scram::default().challenge(&initial, &VERIFIER, &mut Vec::new()) {
        assert_ne!(challenge.verify(messages.0, &mut Vec::new()), Ok(true));
        assert!(challenge.recover_keys(messages.0, &VERIFIER).is_none());
    }
}

fn open(bytes: &[u8]) {
    let Ok(Some((opening, len))) = Opening::read(bytes) else { return };
    assert!(len <= bytes.len().min(MAX_PACKET_LEN));
    // However it is split, it is waited for.
    for end in [len / 2, len.saturating_sub(1)] {
        assert_eq!(Opening::read(&bytes[..end]), Ok(None));
    }
    match opening {
        Opening::Cancel(request) => assert_eq!(request.packet(), bytes[..len]),
        Opening::Startup(startup) => {
            assert!((1..=63).contains(&startup.user.len()) && (1..=63).contains(&startup.database.len()));
            startup.put_negotiation(&mut Vec::new());
        }
        _ => {}
    }
}
