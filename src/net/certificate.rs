//! PEM files, and the facts that logins need from a certificate.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use openssl::pkey::PKey;
use ring::digest;
use rustls::CertificateError;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use x509_cert::Certificate;
use x509_cert::der::asn1::{ContextSpecific, ObjectIdentifier};
use x509_cert::der::{Decode, Encode, SliceReader, TagNumber};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::spki::AlgorithmIdentifierOwned;

use crate::config::Secret;

/// What tells one version of a file from another, even if its time of modification was kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Stamp {
    /// Links are followed, since Kubernetes replaces a secret by turning one.
    pub fn of(path: &Path) -> Self {
        Self(path.metadata().ok().map(|it| (it.ino(), it.size(), it.ctime(), it.ctime_nsec())))
    }
}

/// At least one. The error names the file.
pub fn load_certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match certificates.map_err(|error| unreadable_pem(path, error))? {
        certificates if certificates.is_empty() => Err(unreadable(path, "it holds no PEM certificate")),
        certificates => Ok(certificates),
    }
}

fn load_key(path: &Path, password: Option<&Secret>) -> io::Result<PrivateKeyDer<'static>> {
    if let Some(password) = password {
        let text = std::fs::read(path).map_err(|error| unreadable(path, error))?;
        let key = PKey::private_key_from_pem_passphrase(&text, password.expose().as_bytes());
        let key = key.map_err(|_| unreadable(path, "it holds no PEM private key that sslpassword opens"))?;
        return Ok(PrivateKeyDer::Pkcs8(key.private_key_to_pkcs8()?.into()));
    }
    PrivateKeyDer::from_pem_file(path).map_err(|error| match error {
        pem::Error::NoItemsFound => unreadable(path, "it holds no unencrypted PEM private key"),
        error => unreadable_pem(path, error),
    })
}

#[derive(Debug, thiserror::Error)]
#[error("{key} is not the key of {certificate}")]
pub struct KeyMismatch {
    key: PathBuf,
    certificate: PathBuf,
}

/// A chain and its key, to present to a peer. rustls's own loader refuses the version 1 certificates that
/// `openssl x509 -req` used to make, which peers accept.
pub fn load_identity(
    certificate: &Path,
    key: &Path,
    password: Option<&Secret>,
    provider: &CryptoProvider,
) -> io::Result<Arc<SingleCertAndKey>> {
    let chain = load_certificates(certificate)?;
    let public = public_key(&chain[0]).ok_or_else(|| unreadable(certificate, "it is not an X.509 certificate"))?;
    let signer =
        provider.key_provider.load_private_key(load_key(key, password)?).map_err(|error| unreadable(key, error))?;
    if signer.public_key().is_some_and(|own| own != public) {
        return Err(io::Error::other(KeyMismatch { key: key.into(), certificate: certificate.into() }));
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

/// libpq's rule, from `pq_verify_peer_name_matches_certificate`: any alternative name may match, and the common name
/// counts only if there is no alternative name of the host's kind.
pub fn check_host(certificate: &[u8], host: &ServerName<'_>) -> Result<(), CertificateError> {
    let alternatives = decode(certificate)?.tbs_certificate().get_extension::<SubjectAltName>();
    let alternatives = alternatives.map_err(|_| CertificateError::BadEncoding)?.map_or_else(Vec::new, |(_, all)| all.0);
    let (mut patterns, mut addresses) = (Vec::new(), Vec::new());
    for name in &alternatives {
        match name {
            GeneralName::DnsName(pattern) => patterns.push(pattern.to_string()),
            GeneralName::IpAddress(octets) => addresses.push(address(octets.as_bytes())?),
            _ => {}
        }
    }
    let text = host.to_str();
    let ip = text.parse::<IpAddr>().ok();
    let has_its_kind = if ip.is_some() { !addresses.is_empty() } else { !patterns.is_empty() };
    if !has_its_kind {
        patterns.extend(common_name(certificate));
    }
    let matches = |pattern: &String| match (pattern.strip_prefix("*."), text.split_once('.')) {
        (Some(domain), Some((_, parent))) => !domain.is_empty() && domain.eq_ignore_ascii_case(parent),
        _ => pattern.eq_ignore_ascii_case(&text),
    };
    if patterns.iter().any(matches) || ip.is_some_and(|ip| addresses.contains(&ip)) {
        return Ok(());
    }
    patterns.extend(addresses.iter().map(IpAddr::to_string));
    Err(CertificateError::NotValidForNameContext { expected: host.to_owned(), presented: patterns })
}

fn address(octets: &[u8]) -> Result<IpAddr, CertificateError> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).map_err(|_| CertificateError::BadEncoding)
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
