//! TLS towards clients.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::Ticketer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoClientAuth, NoServerSessionStorage};
use rustls::sign::SingleCertAndKey;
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
    identity: Arc<SingleCertAndKey>,
    clients: Arc<dyn ClientCertVerifier>,
}

impl Tls {
    /// Reads the files.
    pub fn load(settings: &ClientTls) -> io::Result<Option<Self>> {
        Self::load_over(settings, None, &mut Vec::new())
    }

    /// The same, but where pgpin's certificate or the clients' authorities do not load, `old` supplies that part alone, and
    /// the error goes to `errors`. A bad key must not hold back a revocation.
    pub fn load_over(settings: &ClientTls, old: Option<Self>, errors: &mut Vec<io::Error>) -> io::Result<Option<Self>> {
        let (Some(cert_file), Some(key_file), false) =
            (&settings.cert_file, &settings.key_file, settings.mode == SslMode::Disable)
        else {
            return Ok(None);
        };
        let (provider, versions) = crypto(&settings.policy);
        let (old_clients, old_own) = old.map(|old| (old.clients, (old.identity, old.scram))).unzip();
        let clients = or_old(verifier(settings, &provider), old_clients, errors)?;
        let (identity, scram) = or_old(own_certificate(cert_file, key_file, &provider), old_own, errors)?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)
            .map_err(io::Error::other)?
            .with_client_cert_verifier(clients.clone())
            .with_cert_resolver(identity.clone());
        config.alpn_protocols = vec![ALPN.to_vec()];
        // A resumed session keeps its client's certificate, however long ago that expired or was revoked.
        if settings.ca_file.is_some() {
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        } else {
            config.ticketer = Ticketer::new().map_err(io::Error::other)?;
            config.send_tls13_tickets = 1;
        }
        Ok(Some(Self { config: Arc::new(config), scram, identity, clients }))
    }
}

fn or_old<T>(loaded: io::Result<T>, old: Option<T>, errors: &mut Vec<io::Error>) -> io::Result<T> {
    match (loaded, old) {
        (Err(error), Some(old)) => {
            errors.push(error);
            Ok(old)
        }
        (loaded, _) => loaded,
    }
}

fn verifier(settings: &ClientTls, provider: &CryptoProvider) -> io::Result<Arc<dyn ClientCertVerifier>> {
    let Some(file) = &settings.ca_file else { return Ok(Arc::new(NoClientAuth)) };
    Ok(Arc::new(Verifier {
        trust: Trust::from_file(file, &settings.revocations, Side::Client)?,
        signatures: Signatures(provider.signature_verification_algorithms),
        is_mandatory: settings.mode >= SslMode::VerifyCa,
    }))
}

fn own_certificate(cert: &Path, key: &Path, provider: &CryptoProvider) -> io::Result<(Arc<SingleCertAndKey>, Scram)> {
    let chain = load_certificates(cert)?;
    let scram = match end_point_hash(&chain[0]) {
        // pgwire hashes every RSA-PSS certificate with SHA-256, and a wrong binding would fail every login.
        Some(hash) if hash.len() == 32 || !is_rsa_pss(&chain[0]) => {
            Scram::bound_to(&chain[0]).map_err(io::Error::other)?
        }
        _ => Scram::default(),
    };
    Ok((load_identity(cert, key, None, provider)?, scram))
}

fn is_rsa_pss(certificate: &[u8]) -> bool {
    decode(certificate).is_ok_and(|certificate| certificate.signature_algorithm().oid == ID_RSASSA_PSS)
}
