//! Frame boundaries, and the few fields that pgpin reads or writes. Text stays bytes: it is in the client's encoding.

pub mod backend;
mod error;
mod frame;
pub mod frontend;
mod params;

pub use error::{PgError, Severity, SqlState};
pub use frame::{
    Fields, HEADER_LEN, Header, MAX_BODY_LEN, Malformed, Sink, Tag, all_frames, frames, put_frame, put_str,
};
pub use params::Params;
