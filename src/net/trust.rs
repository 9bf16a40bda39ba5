//! Checks of a peer's certificate that webpki does not make, because it reads only X.509 version 3. The recipes in
//! Postgres's manual give version 1 with OpenSSL 3.0.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{Any, Decode, Encode};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints};
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_cert::{Certificate, Version};

use super::certificate::public_key;

const MAX_INTERMEDIATES: usize = 4;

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

    /// Whether a version 1 certificate leads to one of `roots`, through `intermediates` in their order. `None` for
    /// any other version.
    pub fn verify_version_1(
        &self,
        certificate: &[u8],
        intermediates: &[CertificateDer<'_>],
        roots: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Option<Result<(), CertificateError>> {
        let leaf = decode(certificate).ok().filter(|leaf| leaf.tbs_certificate().version() == Version::V1)?;
        Some(self.climb(leaf, intermediates, roots, now))
    }

    fn climb(
        &self,
        mut subject: Certificate,
        intermediates: &[CertificateDer<'_>],
        roots: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        let roots: Vec<_> = roots.iter().filter_map(|root| decode(root).ok()).collect();
        for depth in 0..=MAX_INTERMEDIATES {
            check_dates(&subject, now)?;
            if roots.iter().any(|root| self.has_issued(root, &subject, depth) && check_dates(root, now).is_ok()) {
                return Ok(());
            }
            match intermediates.get(depth).map(|next| decode(next)).transpose()? {
                Some(next) if constraints(&next).is_some() && self.has_issued(&next, &subject, depth) => subject = next,
                _ => break,
            }
        }
        Err(CertificateError::UnknownIssuer)
    }

    fn has_issued(&self, issuer: &Certificate, subject: &Certificate, depth: usize) -> bool {
        let (signed, signature) = (subject.tbs_certificate(), subject.signature().raw_bytes());
        let algorithms = self.0.all.iter().filter(|it| is(signed.signature(), &it.signature_alg_id()));
        issuer.tbs_certificate().subject() == signed.issuer()
            && may_issue(issuer, depth)
            && signed.to_der().is_ok_and(|message| has_signed(issuer, algorithms, &message, signature))
    }
}

pub fn decode(certificate: &[u8]) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}

pub fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.tbs_certificate().validity();
    match now.as_secs() {
        now if now < validity.not_before.to_unix_duration().as_secs() => Err(CertificateError::NotValidYet),
        now if now > validity.not_after.to_unix_duration().as_secs() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}

/// `depth` is how many authorities stand between it and the leaf. One that limits its names or its purposes is
/// refused, since nothing here checks those. Only a root gets this far with no extensions.
fn may_issue(issuer: &Certificate, depth: usize) -> bool {
    let fields = issuer.tbs_certificate();
    let Some(extensions) = fields.extensions() else { return true };
    let is_understood = |extension: &Extension| match extension.extn_id {
        BasicConstraints::OID | KeyUsage::OID => true,
        NameConstraints::OID | ExtendedKeyUsage::OID => false,
        _ => !extension.critical,
    };
    extensions.iter().all(is_understood)
        && constraints(issuer).is_some_and(|it| it.ca && it.path_len_constraint.is_none_or(|most| depth <= most.into()))
        && fields.get_extension::<KeyUsage>().is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
}

fn constraints(certificate: &Certificate) -> Option<BasicConstraints> {
    certificate.tbs_certificate().get_extension().ok()?.map(|(_, constraints)| constraints)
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
