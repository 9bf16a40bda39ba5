//! One simulation, decided wholly by a string of bytes, so that a seed or a fuzzer can drive it.
//!
//! Each client's program is first run against a server of its own. Then all are run at once through pgpin's relay,
//! scheduler and session core, with bytes and tasks cut and delayed anywhere, and each client must hear the same. A client that is refused or cancelled hears
//! the same up to that point, and must still come to its end.

mod any_bytes;
mod events;
mod host;
mod invariants;
mod program;
mod server;
mod sql;
mod world;

use pgpin::wire::backend::{self, read_row};
use pgpin::wire::{Fields, PgError, frames};

pub use self::any_bytes::serve_any_bytes;
pub use self::events::{convoys_form, simulate};
pub use self::invariants::Coverage;
pub use self::program::Program;
pub use self::sql::SCHEMA;

/// The choices that are left. Once there are none, each is the first.
pub struct Dice<'a>(pub &'a [u8]);

impl Dice<'_> {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % bound)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())]
    }
}

/// One line for each whole message from a server, with what a client may rely on.
pub fn summarize(replies: &[u8]) -> Vec<String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\0').replace('\0', "=");
    let lines = frames(replies).map(|(tag, body)| {
        let detail = match tag {
            backend::ERROR | backend::NOTICE => PgError::read(body).code().to_string(),
            // A custom setting that was once used on a backend reads as empty, not as null.
            backend::DATA_ROW => {
                read_row(body).unwrap().iter().map(|value| text(value.unwrap_or_default()) + "|").collect()
            }
            backend::ROW_DESCRIPTION | backend::PARAMETER_DESCRIPTION => Fields(body).u16().unwrap().to_string(),
            backend::COPY_IN | backend::COPY_OUT | backend::COPY_DATA => String::new(),
            _ => text(body),
        };
        format!("{}{detail}", char::from(tag.0))
    });
    lines.collect()
}
