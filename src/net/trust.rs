//! Whether a peer's certificate leads to a trusted root, as OpenSSL judges it for Postgres.
//!
//! webpki takes whatever it is given for a root, with no look at its dates, rights or issuer, so it is given only what
//! is fit. It reads only X.509 version 3, and the recipes in Postgres's manual give version 1 with OpenSSL 3.0.

use std::io;
use std::path::Path;

use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{CertificateError, Error, RootCertStore};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints};
use x509_cert::{Certificate, Version};

use super::certificate::{decode, load_certificates, unreadable};
use super::signatures::Signatures;

const MAX_INTERMEDIATES: usize = 4;
/// How many of the certificates that a peer shows behind its own are looked at.
const MAX_SHOWN: usize = 10;

#[derive(Debug)]
pub struct Trust {
    /// Those that are their own issuers.
    roots: Vec<Known>,
    /// The rest of the file. They can only complete a chain.
    others: Vec<Known>,
    /// The extended key usage that peers need.
    purpose: ObjectIdentifier,
    signatures: Signatures,
}

#[derive(Clone, Debug)]
struct Known {
    der: CertificateDer<'static>,
    decoded: Certificate,
}

impl Trust {
    pub fn load(path: &Path, purpose: ObjectIdentifier, signatures: Signatures) -> io::Result<Self> {
        Self::new(&load_certificates(path)?, purpose, signatures).map_err(|error| unreadable(path, error))
    }

    pub fn new(file: &[CertificateDer<'_>], purpose: ObjectIdentifier, signatures: Signatures) -> io::Result<Self> {
        let (roots, others): (Vec<_>, _) = known(file).partition(|it| is_named_by(&it.decoded, &it.decoded));
        if roots.is_empty() {
            return Err(io::Error::other("there is no root certificate, and an intermediate one is not enough"));
        }
        Ok(Self { roots, others, purpose, signatures })
    }

    /// Every root, fit or not.
    pub fn roots(&self) -> RootCertStore {
        store(&self.roots)
    }

    /// `usual` is webpki's check, with the roots and the intermediates that it may use.
    pub fn verify(
        &self,
        certificate: &CertificateDer<'_>,
        shown: &[CertificateDer<'_>],
        now: UnixTime,
        usual: impl FnOnce(RootCertStore, &[CertificateDer<'_>]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // The self-signed certificate from Postgres's manual is its own authority, which webpki refuses.
        if let Some(own) = self.roots.iter().find(|root| root.der == *certificate && self.suits(&root.decoded)) {
            return Ok(check_dates(&own.decoded, now)?);
        }
        let is_fit = |root: &&Known| self.may_issue(&root.decoded) && check_dates(&root.decoded, now).is_ok();
        let (roots, intermediates) = (self.roots.iter().filter(is_fit).collect::<Vec<_>>(), self.intermediates(shown));
        if let Some(leaf) = decode(certificate).ok().filter(is_version_1) {
            return Ok(self.climb(&leaf, &intermediates, &roots, now)?);
        }
        let roots = Some(store(roots)).filter(|roots| !roots.is_empty()).ok_or(CertificateError::UnknownIssuer)?;
        usual(roots, &intermediates.into_iter().map(|it| it.der).collect::<Vec<_>>())
    }

    /// Whether an authority above it may limit names. webpki holds only alternative names against such a limit.
    pub fn may_limit_names(&self, certificate: &Certificate, shown: &[CertificateDer<'_>]) -> bool {
        let intermediates = self.intermediates(shown);
        let subjects = || intermediates.iter().map(|it| &it.decoded).chain([certificate]);
        let issuers = self.roots.iter().chain(&intermediates).map(|it| &it.decoded);
        issuers
            .filter(|issuer| extensions(issuer).any(|it| it.extn_id == NameConstraints::OID))
            .any(|issuer| subjects().any(|subject| is_named_by(issuer, subject)))
    }

    fn intermediates(&self, shown: &[CertificateDer<'_>]) -> Vec<Known> {
        let all = self.others.iter().cloned().chain(known(&shown[..shown.len().min(MAX_SHOWN)]));
        all.filter(|it| constraints(&it.decoded).is_some() && self.may_issue(&it.decoded)).collect()
    }

    fn climb(
        &self,
        leaf: &Certificate,
        intermediates: &[Known],
        roots: &[&Known],
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        let mut subject = leaf;
        for depth in 0..=MAX_INTERMEDIATES {
            check_dates(subject, now)?;
            let has_issued =
                |it: &Known| allows(&it.decoded, depth) && self.signatures.has_issued(&it.decoded, subject);
            if roots.iter().any(|root| has_issued(root)) {
                return Ok(());
            }
            subject = &intermediates.iter().find(|it| has_issued(it)).ok_or(CertificateError::UnknownIssuer)?.decoded;
        }
        Err(CertificateError::UnknownIssuer)
    }

    /// A root may do without basic constraints if it is of version 1, or has the key usage.
    fn may_issue(&self, issuer: &Certificate) -> bool {
        let Ok(usage) = issuer.tbs_certificate().get_extension::<KeyUsage>() else { return false };
        constraints(issuer).map_or(usage.is_some() || is_version_1(issuer), |it| it.ca)
            && usage.is_none_or(|(_, usage)| usage.key_cert_sign())
            && self.suits(issuer)
    }

    fn suits(&self, certificate: &Certificate) -> bool {
        let purposes = certificate.tbs_certificate().get_extension::<ExtendedKeyUsage>();
        purposes.is_ok_and(|purposes| purposes.is_none_or(|(_, purposes)| purposes.0.contains(&self.purpose)))
    }
}

fn store<'a>(roots: impl IntoIterator<Item = &'a Known>) -> RootCertStore {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.into_iter().map(|root| root.der.clone()));
    store
}

fn known<'a>(certificates: &'a [CertificateDer<'_>]) -> impl Iterator<Item = Known> + 'a {
    certificates.iter().filter_map(|der| Some(Known { decoded: decode(der).ok()?, der: der.to_vec().into() }))
}

/// One that has extensions all the same is left to webpki, which refuses it.
fn is_version_1(certificate: &Certificate) -> bool {
    certificate.tbs_certificate().version() == Version::V1 && extensions(certificate).next().is_none()
}

fn is_named_by(issuer: &Certificate, subject: &Certificate) -> bool {
    issuer.tbs_certificate().subject() == subject.tbs_certificate().issuer()
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.tbs_certificate().validity();
    match now.as_secs() {
        now if now < validity.not_before.to_unix_duration().as_secs() => Err(CertificateError::NotValidYet),
        now if now > validity.not_after.to_unix_duration().as_secs() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}

/// Whether `depth` authorities may stand between it and a version 1 leaf. One that limits names is refused, since
/// nothing here checks those.
fn allows(issuer: &Certificate, depth: usize) -> bool {
    let is_understood = |extension: &Extension| match extension.extn_id {
        BasicConstraints::OID | KeyUsage::OID | ExtendedKeyUsage::OID => true,
        NameConstraints::OID => false,
        _ => !extension.critical,
    };
    extensions(issuer).all(is_understood)
        && constraints(issuer).and_then(|it| it.path_len_constraint).is_none_or(|most| depth <= most.into())
}

fn extensions(certificate: &Certificate) -> impl Iterator<Item = &Extension> {
    certificate.tbs_certificate().extensions().into_iter().flatten()
}

fn constraints(certificate: &Certificate) -> Option<BasicConstraints> {
    certificate.tbs_certificate().get_extension().ok()?.map(|(_, constraints)| constraints)
}
