//! Checks that a peer holds its certificate's key. webpki reads no X.509 version 1 certificate, so it gets the key alone.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::CertificateDer;
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error};
use x509_cert::der::Any;

use super::certificate::{decode, public_key};

/// The signature algorithms that a peer may use.
#[derive(Clone, Copy, Debug)]
pub struct Signatures(pub WebPkiSupportedAlgorithms);

impl Signatures {
    pub fn verify_tls12(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if ParsedCertificate::try_from(certificate).is_ok() {
            return crypto::verify_tls12_signature(message, certificate, signed, &self.0);
        }
        let certificate = decode(certificate)?;
        let key = certificate.tbs_certificate().subject_public_key_info();
        let kind = Any::encode_from(&key.algorithm).map_err(|_| CertificateError::BadEncoding)?;
        let algorithms = self.0.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|(_, all)| *all);
        let mut fitting = algorithms.filter(|algorithm| *algorithm.public_key_alg_id() == *kind.value());
        let (key, signature) = (key.subject_public_key.raw_bytes(), signed.signature());
        match fitting.any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    pub fn verify_tls13(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if ParsedCertificate::try_from(certificate).is_ok() {
            return crypto::verify_tls13_signature(message, certificate, signed, &self.0);
        }
        let key = public_key(certificate).ok_or(CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.0)
    }
}
