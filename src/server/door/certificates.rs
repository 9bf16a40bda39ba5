//! Checks clients' certificates, of X.509 version 1 too.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use x509_cert::der::oid::db::rfc5280::ID_KP_CLIENT_AUTH;

use crate::net::{Signatures, Trust};

#[derive(Debug)]
pub struct Verifier {
    /// Says what to ask a client for. It verifies nothing, as which roots are fit depends on the time.
    usual: Arc<dyn ClientCertVerifier>,
    trust: Trust,
    provider: Arc<CryptoProvider>,
    signatures: Signatures,
}

impl Verifier {
    pub fn load(roots: &Path, is_mandatory: bool, provider: &Arc<CryptoProvider>) -> io::Result<Self> {
        let signatures = Signatures(provider.signature_verification_algorithms);
        let trust = Trust::load(roots, ID_KP_CLIENT_AUTH, signatures)?;
        let builder = WebPkiClientVerifier::builder_with_provider(trust.roots().into(), provider.clone());
        let builder = if is_mandatory { builder } else { builder.allow_unauthenticated() };
        Ok(Self { usual: builder.build().map_err(io::Error::other)?, trust, provider: provider.clone(), signatures })
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.usual.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.usual.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.trust.verify(certificate, intermediates, now, |roots, intermediates| {
            let usual = WebPkiClientVerifier::builder_with_provider(roots.into(), self.provider.clone()).build();
            let usual = usual.map_err(|error| Error::General(error.to_string()))?;
            usual.verify_client_cert(certificate, intermediates, now).map(drop)
        })?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.signatures.verify_tls12(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.signatures.verify_tls13(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
