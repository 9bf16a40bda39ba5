//! TLS towards clients.

use std::io;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::ring::Ticketer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoClientAuth, NoServerSessionStorage};
use x509_cert::der::oid::db::rfc5912::ID_RSASSA_PSS;

use super::certificates::Verifier;
use crate::auth::Scram;
use crate::config::{ClientTls, SslMode};
use crate::net::{Side, Signatures, Trust, crypto, decode, end_point_hash, load_certificates, load_identity};

pub const ALPN: &[u8] = b"postgresql";

#[derive(Clone)]
pub struct Tls {
    pub config: Arc<ServerConfig>,
    /// With channel binding, if the certificate allows it.
    pub scram: Scram,
}

impl Tls {
    /// Reads the files.
    pub fn load(settings: &ClientTls) -> io::Result<Option<Self>> {
        let (Some(cert_file), Some(key_file), false) =
            (&settings.cert_file, &settings.key_file, settings.mode == SslMode::Disable)
        else {
            return Ok(None);
        };
        let (provider, versions) = crypto(&settings.policy);
        let clients: Arc<dyn ClientCertVerifier> = match &settings.ca_file {
            Some(file) => Arc::new(Verifier {
                trust: Trust::from_file(file, &settings.revocations, Side::Client)?,
                signatures: Signatures(provider.signature_verification_algorithms),
                is_mandatory: settings.mode >= SslMode::VerifyCa,
            }),
            None => Arc::new(NoClientAuth),
        };
        let chain = load_certificates(cert_file)?;
        let scram = match end_point_hash(&chain[0]) {
            // pgwire hashes every RSA-PSS certificate with SHA-256, and a wrong binding would fail every login.
            Some(hash) if hash.len() == 32 || !is_rsa_pss(&chain[0]) => {
                Scram::bound_to(&chain[0]).map_err(io::Error::other)?
            }
            _ => Scram::default(),
        };
        let identity = load_identity(cert_file, key_file, None, &provider)?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)
            .map_err(io::Error::other)?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(identity);
        config.alpn_protocols = vec![ALPN.to_vec()];
        // A resumed session keeps its client's certificate, however long ago that expired or was revoked.
        if settings.ca_file.is_some() {
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        } else {
            config.ticketer = Ticketer::new().map_err(io::Error::other)?;
            config.send_tls13_tickets = 1;
        }
        Ok(Some(Self { config: Arc::new(config), scram }))
    }
}

fn is_rsa_pss(certificate: &[u8]) -> bool {
    decode(certificate).is_ok_and(|certificate| certificate.signature_algorithm().oid == ID_RSASSA_PSS)
}
