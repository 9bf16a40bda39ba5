//! The ciphers and protocol versions that TLS uses, on either side.

use std::sync::Arc;

use rustls::SupportedProtocolVersion;
use rustls::crypto::CryptoProvider;

use crate::config::TlsPolicy;

/// What to build a rustls config with.
pub fn crypto(policy: &TlsPolicy) -> (Arc<CryptoProvider>, Vec<&'static SupportedProtocolVersion>) {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds with nothing but a C compiler")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.cipher_suites.retain(|suite| policy.allows(suite.suite().into()));
    provider.kx_groups.retain(|group| policy.groups.is_empty() || policy.groups.contains(&group.name().into()));
    let mut versions: Vec<_> = provider.cipher_suites.iter().map(|suite| suite.version()).collect();
    versions.dedup();
    (Arc::new(provider), versions)
}
