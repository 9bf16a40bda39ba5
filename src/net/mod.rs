//! Sockets, with or without TLS, that can move between runtimes.

mod address;
mod certificate;
mod crypto;
mod frame;
mod socket;
mod stream;
mod tcp_info;
mod tls;

pub use address::{Address, resolve};
pub use certificate::{
    common_name, end_point_hash, load_certificates, load_identity, load_key, load_roots, public_key,
};
pub use crypto::crypto;
pub use frame::read_frame;
pub use stream::Stream;
