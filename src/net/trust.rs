//! Whether a peer's certificate leads to a trusted root. OpenSSL decides, as it does for libpq and for Postgres.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use openssl::error::ErrorStack;
use openssl::ssl::SslFiletype;
use openssl::stack::Stack;
use openssl::x509::store::{X509Lookup, X509Store, X509StoreBuilder};
use openssl::x509::verify::{X509VerifyFlags, X509VerifyParam};
use openssl::x509::{X509, X509PurposeId, X509StoreContext, X509VerifyResult};
use rustls::pki_types::CertificateDer;
use rustls::{CertificateError, DistinguishedName, OtherError};

use super::certificate::{load_certificates, unreadable};
use crate::config::Revocations;

/// 112 bits: no SHA-1 signature, and no RSA key of under 2,048 bits.
const SECURITY_LEVEL: i32 = 2;

/// Whose certificates are verified, which decides the key usage that they need.
#[derive(Clone, Copy)]
pub enum Side {
    Client,
    Server,
}

pub struct Trust {
    store: X509Store,
    subjects: Vec<DistinguishedName>,
}

impl Trust {
    pub fn from_file(path: &Path, revocations: &Revocations, side: Side) -> io::Result<Self> {
        let authorities = load_certificates(path)?.iter().map(|der| X509::from_der(der)).collect::<Result<_, _>>();
        let authorities: Vec<_> = authorities.map_err(|_| unreadable(path, "a certificate in it is not X.509"))?;
        if !authorities.iter().any(|it| it.subject_name().try_cmp(it.issuer_name()).is_ok_and(|order| order.is_eq())) {
            return Err(unreadable(path, "there is no root certificate, and an intermediate one is not enough"));
        }
        Self::new(authorities, revocations, side)
    }

    /// A bundled OpenSSL does not know where this system keeps its roots, so they are found for it.
    pub fn from_system(revocations: &Revocations, side: Side) -> io::Result<Self> {
        let found = rustls_native_certs::load_native_certs().certs;
        match found.iter().filter_map(|der| X509::from_der(der).ok()).collect::<Vec<_>>() {
            roots if roots.is_empty() => Err(io::Error::other("sslrootcert=system: there is no root certificate")),
            roots => Self::new(roots, revocations, side),
        }
    }

    fn new(authorities: Vec<X509>, revocations: &Revocations, side: Side) -> io::Result<Self> {
        let (mut store, mut rules, mut subjects) = (X509StoreBuilder::new()?, X509VerifyParam::new()?, Vec::new());
        for authority in authorities {
            subjects.push(authority.subject_name().to_der()?.into());
            store.add_cert(authority)?;
        }
        if let Some(path) = &revocations.file {
            path.metadata().map_err(|error| unreadable(path, error))?;
            let loaded = store.add_lookup(X509Lookup::file())?.load_crl_file(path, SslFiletype::PEM);
            loaded.map_err(|_| unreadable(path, "it holds no PEM revocation list"))?;
        }
        if let Some(dir) = &revocations.dir {
            dir.read_dir().map_err(|error| unreadable(dir, error))?;
            store.add_lookup(X509Lookup::hash_dir())?.add_dir(&dir.to_string_lossy(), SslFiletype::PEM)?;
        }
        if !revocations.is_empty() {
            rules.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
        }
        rules.set_auth_level(SECURITY_LEVEL);
        rules.set_purpose(match side {
            Side::Client => X509PurposeId::SSL_CLIENT,
            Side::Server => X509PurposeId::SSL_SERVER,
        })?;
        store.set_param(&rules)?;
        Ok(Self { store: store.build(), subjects })
    }

    /// The names of the authorities, by which a client chooses its certificate.
    pub fn subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    /// Checks the chain as of now. `shown` are the certificates that the peer sent behind its own.
    pub fn verify(&self, certificate: &CertificateDer<'_>, shown: &[CertificateDer<'_>]) -> Result<(), rustls::Error> {
        let verdict = || -> Result<_, ErrorStack> {
            let (certificate, mut chain) = (X509::from_der(certificate)?, Stack::new()?);
            shown.iter().try_for_each(|der| chain.push(X509::from_der(der)?))?;
            X509StoreContext::new()?.init(&self.store, &certificate, &chain, |context| {
                Ok(if context.verify_cert()? { Ok(()) } else { Err(explain(context.error())) })
            })
        };
        Ok(verdict().unwrap_or(Err(CertificateError::BadEncoding))?)
    }
}

impl fmt::Debug for Trust {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trust").finish_non_exhaustive()
    }
}

/// The common faults have alerts of their own. The numbers are the `X509_V_ERR_` codes of OpenSSL's x509_vfy.h.
fn explain(fault: X509VerifyResult) -> CertificateError {
    match fault.as_raw() {
        2 | 18..=21 => CertificateError::UnknownIssuer,
        9 => CertificateError::NotValidYet,
        10 => CertificateError::Expired,
        23 => CertificateError::Revoked,
        _ => CertificateError::Other(OtherError(Arc::new(fault))),
    }
}
