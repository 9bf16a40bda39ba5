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

use crate::net::{Signatures, load_certificates, load_roots};

#[derive(Debug)]
pub struct Verifier {
    usual: Arc<dyn ClientCertVerifier>,
    roots: Vec<CertificateDer<'static>>,
    signatures: Signatures,
}

impl Verifier {
    pub fn load(roots: &Path, is_mandatory: bool, provider: &Arc<CryptoProvider>) -> io::Result<Self> {
        let builder = WebPkiClientVerifier::builder_with_provider(load_roots(roots)?.into(), provider.clone());
        let builder = if is_mandatory { builder } else { builder.allow_unauthenticated() };
        Ok(Self {
            usual: builder.build().map_err(io::Error::other)?,
            roots: load_certificates(roots)?,
            signatures: Signatures(provider.signature_verification_algorithms),
        })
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
        match self.signatures.verify_version_1(certificate, intermediates, &self.roots, now) {
            Some(verdict) => verdict.map(|()| ClientCertVerified::assertion()).map_err(Error::from),
            None => self.usual.verify_client_cert(certificate, intermediates, now),
        }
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
