//! TLS towards Postgres, verified as libpq verifies it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme};
use x509_cert::der::oid::db::rfc5280::ID_KP_SERVER_AUTH;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use crate::config::{RootCert, ServerTls, SslMode};
use crate::net::{self, Signatures, Trust, decode};

pub(super) const ALPN: &[u8] = b"postgresql";

/// One config for each set of settings. It is built again when one of its files changes.
#[derive(Default)]
pub(super) struct TlsConfigs(Mutex<HashMap<ServerTls, (Modified, Arc<ClientConfig>)>>);

type Modified = [Option<SystemTime>; 3];

impl TlsConfigs {
    pub fn get(&self, settings: &ServerTls) -> io::Result<Arc<ClientConfig>> {
        let root = settings.root_cert.as_ref().and_then(|root| match root {
            RootCert::System => None,
            RootCert::File(path) => Some(path),
        });
        let files = [root, settings.cert_file.as_ref(), settings.key_file.as_ref()];
        let modified = files.map(|path| path?.metadata().ok()?.modified().ok());
        let mut configs = self.0.lock();
        let config = match configs.get(settings) {
            Some((known, config)) if *known == modified => return Ok(config.clone()),
            Some((_, old)) => build(settings).unwrap_or_else(|error| {
                tracing::warn!(%error, "keeping the old certificates for connections to the server");
                old.clone()
            }),
            None => build(settings)?,
        };
        configs.insert(settings.clone(), (modified, config.clone()));
        Ok(config)
    }
}

fn build(settings: &ServerTls) -> io::Result<Arc<ClientConfig>> {
    let (provider, versions) = net::crypto(&settings.policy);
    let signatures = Signatures(provider.signature_verification_algorithms);
    let trust = match &settings.root_cert {
        None if settings.mode >= SslMode::VerifyCa => return Err(io::Error::other("sslrootcert is not set")),
        None => None,
        Some(RootCert::File(path)) => Some(Trust::load(path, ID_KP_SERVER_AUTH, signatures)?),
        Some(RootCert::System) => Some(
            Trust::new(&rustls_native_certs::load_native_certs().certs, ID_KP_SERVER_AUTH, signatures)
                .map_err(|error| io::Error::other(format!("sslrootcert=system: {error}")))?,
        ),
    };
    let verifier = Verifier { trust, checks_name: settings.mode == SslMode::VerifyFull, signatures };
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
    let builder = builder.map_err(io::Error::other)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match (&settings.cert_file, &settings.key_file) {
        (Some(certificate), Some(key)) => {
            builder.with_client_cert_resolver(net::load_identity(certificate, key, &provider)?)
        }
        _ => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN.to_vec()];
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
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        trust.verify(certificate, intermediates, now, |roots, intermediates| {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots, intermediates, now, self.signatures.0.all)
        })?;
        let is_unlimited = || decode(certificate).is_ok_and(|leaf| !trust.may_limit_names(&leaf, intermediates));
        if self.checks_name && !(has_common_name(certificate, name) && is_unlimited()) {
            let parsed = ParsedCertificate::try_from(certificate).map_err(|_| CertificateError::NotValidForName)?;
            verify_server_name(&parsed, name)?;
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

/// libpq falls back on the common name when a certificate has no alternative name of the host's kind.
fn has_common_name(certificate: &[u8], host: &ServerName<'_>) -> bool {
    let is_of_its_kind = |name: &GeneralName| match host {
        ServerName::IpAddress(_) => matches!(name, GeneralName::IpAddress(_)),
        _ => matches!(name, GeneralName::DnsName(_)),
    };
    let Ok(decoded) = decode(certificate) else { return false };
    let Ok(names) = decoded.tbs_certificate().get_extension::<SubjectAltName>() else { return false };
    if names.is_some_and(|(_, names)| names.0.iter().any(is_of_its_kind)) {
        return false;
    }
    let (Some(name), host) = (net::common_name(certificate), host.to_str()) else { return false };
    match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, parent))) => domain.eq_ignore_ascii_case(parent),
        _ => name.eq_ignore_ascii_case(&host),
    }
}
