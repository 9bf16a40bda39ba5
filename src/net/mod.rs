//! Sockets, with or without TLS, that can move between runtimes.

mod address;
mod certificate;
mod crypto;
mod frame;
mod socket;
mod stream;
mod tcp_info;
mod tls;
mod trust;

pub use address::{Address, resolve};
pub use certificate::{common_name, end_point_hash, load_certificates, load_identity, load_roots};
pub use crypto::crypto;
pub use frame::read_frame;
pub use socket::unpace_loopback;
pub use stream::Stream;
pub use trust::{Signatures, check_dates, decode};
