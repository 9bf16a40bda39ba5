//! Sockets, with or without TLS, that can move between runtimes.

mod address;
mod certificate;
mod crypto;
mod descriptors;
mod frame;
mod signatures;
mod socket;
mod stream;
mod tcp_info;
mod tls;
mod trust;

pub use address::{Address, resolve};
pub use certificate::{
    KeyMismatch, Stamp, check_host, common_name, decode, end_point_hash, load_certificates, load_identity,
};
pub use crypto::crypto;
pub use descriptors::{receive_sockets, send_sockets};
pub use frame::read_frame;
pub use signatures::Signatures;
pub use socket::unpace_loopback;
pub use stream::Stream;
pub use trust::{Side, Trust};
