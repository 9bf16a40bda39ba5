//! What an old process sends to a new one. Whatever is read can be written, and reads back the same.

use std::time::Instant;

use pgpin::server::handover::{Note, Record};
use pgpin::session::{KnownStatements, Session};
use pgpin::sql::Catalog;
use pgpin::wire::frames;

pub fn session(bytes: &[u8]) {
    let restore = |bytes: &[u8]| Session::restore(bytes, &Catalog::default(), &KnownStatements::default());
    let Ok(saved) = restore(bytes).map(|session| session.save()) else { return };
    let again = restore(&saved).unwrap().save();
    // Named statements are written in no particular order.
    let messages = |bytes| {
        let mut all: Vec<_> = frames(bytes).filter(|(tag, _)| tag.0 != b'R').map(|(tag, body)| (tag.0, body)).collect();
        all.sort_unstable();
        all
    };
    assert_eq!(messages(&again), messages(&saved));
}

pub fn records(bytes: &[u8]) {
    let now = Instant::now();
    if let Ok(written) = Record::read(bytes, now).map(|record| record.to_bytes(now)) {
        assert_eq!(Record::read(&written, now).unwrap().to_bytes(now), written);
    }

    let rewrite = |(tag, body)| Some(Note::read(tag, body, &mut [None].into()).ok()??.to_bytes());
    for written in frames(bytes).filter_map(rewrite) {
        let (tag, body) = frames(&written).next().unwrap();
        assert_eq!(Note::read(tag, body, &mut [None].into()).unwrap().unwrap().to_bytes(), written);
    }
}
