//! Checks signatures, also by the keys of X.509 version 1 certificates, which webpki does not read.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error};
use x509_cert::Certificate;
use x509_cert::der::{Any, Encode};
use x509_cert::spki::AlgorithmIdentifierOwned;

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
        let algorithms = self.0.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|(_, all)| *all);
        match has_signed(&decode(certificate)?, algorithms, message, signed.signature()) {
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

    pub(super) fn has_issued(&self, issuer: &Certificate, subject: &Certificate) -> bool {
        let (signed, signature) = (subject.tbs_certificate(), subject.signature().raw_bytes());
        let algorithms = self.0.all.iter().filter(|it| is(signed.signature(), &it.signature_alg_id()));
        issuer.tbs_certificate().subject() == signed.issuer()
            && subject.signature_algorithm() == signed.signature()
            && signed.to_der().is_ok_and(|message| has_signed(issuer, algorithms, &message, signature))
    }
}

fn has_signed<'a>(
    signer: &Certificate,
    algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.tbs_certificate().subject_public_key_info();
    let mut fitting = algorithms.filter(|algorithm| is(&key.algorithm, &algorithm.public_key_alg_id()));
    fitting.any(|algorithm| algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok())
}

fn is(algorithm: &AlgorithmIdentifierOwned, encoded: &[u8]) -> bool {
    Any::encode_from(algorithm).is_ok_and(|own| own.value() == encoded)
}
