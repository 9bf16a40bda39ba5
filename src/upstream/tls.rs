//! TLS towards Postgres, verified as libpq verifies it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};

use crate::config::{Revocations, RootCert, ServerTls, SslMode};
use crate::net::{self, Side, Signatures, Stamp, Trust};

pub(super) const ALPN: &[u8] = b"postgresql";

/// One config for each set of settings. It is built again when one of its files changes.
#[derive(Default)]
pub(super) struct TlsConfigs(Mutex<HashMap<ServerTls, Built>>);

struct Built {
    config: Arc<ClientConfig>,
    from: Stamps,
    /// The files that last failed to load. They are tried again for each connection, and logged once.
    failed: Option<Stamps>,
}

type Stamps = [Option<Stamp>; 5];

impl TlsConfigs {
    pub fn get(&self, settings: &ServerTls) -> io::Result<Arc<ClientConfig>> {
        let root = settings.root_cert.as_ref().and_then(|root| match root {
            RootCert::System => None,
            RootCert::File(path) => Some(path),
        });
        let Revocations { file: list, dir: lists } = &settings.revocations;
        let files = [root, settings.cert_file.as_ref(), settings.key_file.as_ref(), list.as_ref(), lists.as_ref()];
        let stamps = files.map(|path| path.map(|path| Stamp::of(path)));
        let mut configs = self.0.lock();
        let known = configs.get_mut(settings);
        if let Some(known) = known.as_ref().filter(|known| known.from == stamps) {
            return Ok(known.config.clone());
        }
        match (build(settings), known) {
            (Ok(config), _) => {
                configs.insert(settings.clone(), Built { config: config.clone(), from: stamps, failed: None });
                Ok(config)
            }
            (Err(error), Some(old)) => {
                if old.failed.replace(stamps) != Some(stamps) {
                    tracing::warn!(%error, "keeping the old certificates for connections to the server");
                }
                Ok(old.config.clone())
            }
            (Err(error), None) => Err(error),
        }
    }
}

fn build(settings: &ServerTls) -> io::Result<Arc<ClientConfig>> {
    let (provider, versions) = net::crypto(&settings.policy);
    let signatures = Signatures(provider.signature_verification_algorithms);
    let trust = match &settings.root_cert {
        None if settings.mode >= SslMode::VerifyCa => return Err(io::Error::other("sslrootcert is not set")),
        None => None,
        Some(RootCert::File(path)) => Some(Trust::from_file(path, &settings.revocations, Side::Server)?),
        Some(RootCert::System) => Some(Trust::from_system(&settings.revocations, Side::Server)?),
    };
    let verifier = Verifier { trust, checks_name: settings.mode == SslMode::VerifyFull, signatures };
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
    let builder = builder.map_err(io::Error::other)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match (&settings.cert_file, &settings.key_file) {
        (Some(certificate), Some(key)) => builder.with_client_cert_resolver(net::load_identity(
            certificate,
            key,
            settings.key_password.as_ref(),
            &provider,
        )?),
        _ => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN.to_vec()];
    config.enable_sni = !settings.hides_name;
    // Postgres resumes no sessions.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

#[derive(Debug)]
struct Verifier {
    /// With none, any certificate will do, as under `sslmode=require`.
    trust: Option<Trust>,
    checks_name: bool,
    signatures: Signatures,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        trust.verify(certificate, intermediates)?;
        if self.checks_name {
            net::check_host(certificate, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.signatures.verify_tls12(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.signatures.verify_tls13(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.signatures.0.supported_schemes()
    }
}
