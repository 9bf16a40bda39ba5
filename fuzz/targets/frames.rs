//! Frame boundaries, and every message that pgpin reads fields from. What is read is written back unchanged.

use pgpin::wire::backend::{self, Status};
use pgpin::wire::frontend::{self, Bind, Parse, Target};
use pgpin::wire::{HEADER_LEN, Header, PgError, Severity, frames};

pub fn run(data: &[u8]) {
    let mut used = 0;
    for (tag, body) in frames(data) {
        let header = Header::peek(&data[used..]).unwrap().unwrap();
        assert_eq!((header.tag, header.body_len), (tag, body.len()));
        used += header.frame_len();
        read(body);
    }
    assert!(!matches!(Header::peek(&data[used..]), Ok(Some(header)) if header.frame_len() <= data.len() - used));
    read(data);
}

fn read(body: &[u8]) {
    let assert_rewrites = |put: &dyn Fn(&mut Vec<u8>)| {
        let mut out = Vec::new();
        put(&mut out);
        assert_eq!(frames(&out).map(|(_, body)| body).collect::<Vec<_>>(), [body]);
    };
    if let Ok(parse) = Parse::read(body) {
        assert_rewrites(&|out| parse.put(out));
    }
    if let Ok(bind) = Bind::read(body) {
        assert_rewrites(&|out| bind.put(out, 0));
        assert!(bind.argument(0).is_err());
        [1, 2, 3, u16::MAX].into_iter().for_each(|number| _ = bind.argument(number));
    }
    if let Ok(target) = Target::read(body) {
        let mut out = Vec::new();
        target.put(&mut out, frontend::CLOSE);
        assert!(body.starts_with(&out[HEADER_LEN..]));
    }
    if let Ok(values) = backend::read_row(body) {
        let mut out = Vec::new();
        backend::put_values(&mut out, &values);
        assert!(body.starts_with(&out));
    }
    _ = Status::read(body);
    let (error, mut out) = (PgError::read(body), Vec::new());
    error.put(&mut out, Severity::Error);
    assert_eq!(PgError::read(&out[HEADER_LEN..]).message(), error.message());
}
