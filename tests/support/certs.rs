//! Certificates made on the spot.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use super::process::hand_over;
use super::scratch::Scratch;

/// A root certificate that can issue others.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub cert_path: PathBuf,
    _dir: Scratch,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("test root {}", fastrand::u32(..)));
        let (key, dir) = (new_key(), Scratch::new());
        let cert_path = dir.write("root.crt", params.self_signed(&key).unwrap().pem());
        Self { issuer: Issuer::new(params, key), cert_path, _dir: dir }
    }

    /// A certificate for `localhost` and `127.0.0.1`.
    pub fn server(&self) -> Certificate {
        self.issue("localhost", &["localhost", "127.0.0.1"])
    }

    /// A certificate with this common name (a client's user name) and these alternative names.
    pub fn issue(&self, common_name: &str, names: &[&str]) -> Certificate {
        let mut params = CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>()).unwrap();
        params.distinguished_name.push(DnType::CommonName, common_name);
        let (key, dir) = (new_key(), Scratch::new());
        let cert_path = dir.write("leaf.crt", params.signed_by(&key, &self.issuer).unwrap().pem());
        let key_path = dir.join("leaf.key");
        write_key(&key_path, key.serialize_pem().as_bytes());
        Certificate { cert_path, key_path, _dir: dir }
    }

    /// What a client that trusts this root connects with, showing `identity` if it is asked for one.
    pub fn client_config(&self, identity: Option<&Certificate>) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(&self.cert_path).unwrap()).unwrap();
        #[allow(deprecated, reason = "ring, the one provider in this build, has no post-quantum key exchange")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let Some(identity) = identity else { return builder.with_no_client_auth() };
        let chain = vec![CertificateDer::from_pem_file(&identity.cert_path).unwrap()];
        builder.with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(&identity.key_path).unwrap()).unwrap()
    }
}

impl Default for Authority {
    fn default() -> Self {
        Self::new()
    }
}

/// A certificate and its key, as PEM files that last as long as this value.
pub struct Certificate {
    pub cert_path: PathBuf,
    pub key_path: PathBuf,
    _dir: Scratch,
}

/// Writes a key with the owner and mode that Postgres insists on.
pub fn write_key(path: &Path, pem: &[u8]) {
    fs::write(path, pem).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    hand_over(path);
}

/// Channel binding hashes a certificate as its signature does, and [`Login`](super::Login) knows only SHA-256.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap()
}
