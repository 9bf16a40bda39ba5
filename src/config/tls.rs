//! TLS settings, towards clients and towards Postgres. Only paths are kept: the files are read by those who use them.

use std::path::PathBuf;

use super::Secret;
use super::words::words;

words! {
    /// libpq's `sslmode`, weakest first.
    #[derive(Default, PartialOrd, Ord)]
    SslMode {
        Disable = "disable",
        Allow = "allow",
        #[default]
        Prefer = "prefer",
        Require = "require",
        VerifyCa = "verify-ca",
        VerifyFull = "verify-full",
    }
}

/// TLS between clients and pgpin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientTls {
    /// `Allow` and `Prefer` offer TLS. `Require` refuses plain TCP. The `Verify` modes also demand a client certificate
    /// signed by `ca_file`. Unless it is `Disable`, `cert_file` and `key_file` are set.
    pub mode: SslMode,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// Signs client certificates. When it is set, clients are asked for one.
    pub ca_file: Option<PathBuf>,
    pub revocations: Revocations,
    pub policy: TlsPolicy,
}

impl Default for ClientTls {
    fn default() -> Self {
        let (cert_file, key_file, ca_file, revocations, policy) = Default::default();
        Self { mode: SslMode::Disable, cert_file, key_file, ca_file, revocations, policy }
    }
}

/// TLS between pgpin and Postgres.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServerTls {
    pub mode: SslMode,
    /// As in libpq, `Require` with a root certificate verifies as `VerifyCa` does. Always set in the `Verify` modes.
    pub root_cert: Option<RootCert>,
    /// pgpin's own certificate. Set together with `key_file`.
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// Decrypts `key_file`.
    pub key_password: Option<Secret>,
    pub revocations: Revocations,
    /// Leave the host's name out of the handshake, as `sslsni=0` asks.
    pub hides_name: bool,
    pub negotiation: SslNegotiation,
    pub policy: TlsPolicy,
}

/// Certificate revocation lists. With any, every authority in a chain needs a current one, as in Postgres.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Revocations {
    pub file: Option<PathBuf>,
    /// Prepared with `openssl rehash`.
    pub dir: Option<PathBuf>,
}

impl Revocations {
    pub fn is_empty(&self) -> bool {
        self.file.is_none() && self.dir.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum RootCert {
    /// The operating system's trust store.
    System,
    File(PathBuf),
}

words! {
    #[derive(Default)]
    SslNegotiation {
        /// Ask with an SSLRequest first.
        #[default]
        Postgres = "postgres",
        Direct = "direct",
    }
}

/// Which protocol versions and cipher suites may be used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TlsPolicy {
    pub min_version: TlsVersion,
    pub max_version: TlsVersion,
    /// The TLS 1.2 suites to allow, by IANA number. Empty allows all that rustls has.
    pub tls12_suites: Vec<u16>,
    /// The same for TLS 1.3.
    pub tls13_suites: Vec<u16>,
    /// The groups to allow for key exchange, by IANA number. Empty allows all that rustls has.
    pub groups: Vec<u16>,
}

impl TlsPolicy {
    /// Whether the cipher suite with this IANA number may be used.
    pub fn allows(&self, suite: u16) -> bool {
        let (version, listed) = match suite >> 8 {
            0x13 => (TlsVersion::Tls13, &self.tls13_suites),
            _ => (TlsVersion::Tls12, &self.tls12_suites),
        };
        (self.min_version..=self.max_version).contains(&version) && (listed.is_empty() || listed.contains(&suite))
    }
}

impl Default for TlsPolicy {
    fn default() -> Self {
        Self {
            min_version: TlsVersion::Tls12,
            max_version: TlsVersion::Tls13,
            tls12_suites: Vec::new(),
            tls13_suites: Vec::new(),
            groups: Vec::new(),
        }
    }
}

words! {
    #[derive(PartialOrd, Ord)]
    TlsVersion {
        Tls12 = "TLSv1.2",
        Tls13 = "TLSv1.3",
    }
}
