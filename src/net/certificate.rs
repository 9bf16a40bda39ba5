//! PEM files, and the facts that logins need from a certificate.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use ring::digest;
use rustls::CertificateError;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, SubjectPublicKeyInfoDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use x509_cert::Certificate;
use x509_cert::der::asn1::{ContextSpecific, ObjectIdentifier};
use x509_cert::der::{Decode, Encode, SliceReader, TagNumber};
use x509_cert::spki::AlgorithmIdentifierOwned;

/// At least one. The error names the file.
pub fn load_certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match certificates.map_err(|error| unreadable_pem(path, error))? {
        certificates if certificates.is_empty() => Err(unreadable(path, "it holds no PEM certificate")),
        certificates => Ok(certificates),
    }
}

fn load_key(path: &Path) -> io::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| match error {
        pem::Error::NoItemsFound => unreadable(path, "it holds no unencrypted PEM private key"),
        error => unreadable_pem(path, error),
    })
}

/// A chain and its key, to present to a peer. rustls's own loader refuses the version 1 certificates that
/// `openssl x509 -req` used to make, which peers accept.
pub fn load_identity(certificate: &Path, key: &Path, provider: &CryptoProvider) -> io::Result<Arc<SingleCertAndKey>> {
    let chain = load_certificates(certificate)?;
    let public = public_key(&chain[0]).ok_or_else(|| unreadable(certificate, "it is not an X.509 certificate"))?;
    let signer = provider.key_provider.load_private_key(load_key(key)?).map_err(|error| unreadable(key, error))?;
    if signer.public_key().is_some_and(|own| own != public) {
        return Err(io::Error::other(format!("{} is not the key of {}", key.display(), certificate.display())));
    }
    Ok(Arc::new(CertifiedKey::new(chain, signer).into()))
}

/// The library's own messages quote the offending line, which may be part of a key.
fn unreadable_pem(path: &Path, error: pem::Error) -> io::Error {
    match error {
        pem::Error::Io(error) => unreadable(path, error),
        _ => unreadable(path, "it is not in PEM format, or its line breaks were lost"),
    }
}

pub(super) fn unreadable(path: &Path, cause: impl fmt::Display) -> io::Error {
    io::Error::other(format!("cannot read {}: {cause}", path.display()))
}

pub fn decode(certificate: &[u8]) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}

pub fn public_key(certificate: &[u8]) -> Option<SubjectPublicKeyInfoDer<'static>> {
    let certificate = Certificate::from_der(certificate).ok()?;
    certificate.tbs_certificate().subject_public_key_info().to_der().ok().map(Into::into)
}

pub fn common_name(certificate: &[u8]) -> Option<String> {
    let certificate = Certificate::from_der(certificate).ok()?;
    certificate.tbs_certificate().subject().common_name().ok()?.map(String::from)
}

/// The `tls-server-end-point` channel binding of RFC 5929: the certificate, hashed as its own signature was. `None`
/// for a signature that names no hash, such as Ed25519, and for SHA-224.
pub fn end_point_hash(certificate: &[u8]) -> Option<Vec<u8>> {
    let parsed = Certificate::from_der(certificate).ok()?;
    let hash = match signature_hash(parsed.signature_algorithm())?.to_string().as_str() {
        // MD5 and SHA-1 give way to SHA-256.
        "1.2.840.113549.1.1.4" | "1.2.840.113549.1.1.5" | "1.2.840.10045.4.1" | SHA_1 => &digest::SHA256,
        "1.2.840.113549.1.1.11" | "1.2.840.10045.4.3.2" | "2.16.840.1.101.3.4.2.1" => &digest::SHA256,
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" | "2.16.840.1.101.3.4.2.2" => &digest::SHA384,
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" | "2.16.840.1.101.3.4.2.3" => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}

const SHA_1: &str = "1.3.14.3.2.26";
const RSA_PSS: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.10");

/// The identifier that implies a signature's hash: its own, except that RSA-PSS has the hash as a parameter.
fn signature_hash(signature: &AlgorithmIdentifierOwned) -> Option<ObjectIdentifier> {
    if signature.oid != RSA_PSS {
        return Some(signature.oid);
    }
    let mut parameters = SliceReader::new(signature.parameters.as_ref()?.value()).ok()?;
    let hash = ContextSpecific::<AlgorithmIdentifierOwned>::decode_explicit(&mut parameters, TagNumber(0)).ok()?;
    Some(hash.map_or(ObjectIdentifier::new_unwrap(SHA_1), |hash| hash.value.oid))
}
