//! Directories and ports that belong to one test.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::process::Undertaker;

/// A directory that the unprivileged servers can use too. It goes when dropped, or when this process ends.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        static ROOT: LazyLock<(PathBuf, Undertaker)> = LazyLock::new(|| {
            raise_descriptor_limit();
            let root = tempfile::Builder::new().prefix("pgpin-test-").tempdir().unwrap().keep();
            fs::set_permissions(&root, Permissions::from_mode(0o711)).unwrap();
            // The pause lets the servers stop writing first.
            let undertaker = Undertaker::new(r#"sleep 2; rm -rf "$1""#, root.as_os_str());
            (root, undertaker)
        });
        let dir = tempfile::Builder::new().prefix("t").tempdir_in(&ROOT.0).unwrap();
        fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).unwrap();
        Self(dir)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Writes a file and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        fs::write(&path, contents).unwrap();
        path
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

/// A TCP port on loopback that no other test, in this process or another, is given while this process lives.
///
/// It lies below the range from which the kernel picks outgoing ports, and is reserved by holding its UDP twin.
pub fn free_port() -> u16 {
    static RESERVED: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    for _ in 0..1000 {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(12_000..32_000)));
        let Ok(twin) = UdpSocket::bind(address) else { continue };
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        probe.set_reuse_address(true).unwrap();
        if probe.bind(&address.into()).is_ok() {
            RESERVED.lock().unwrap().push(twin);
            return address.port();
        }
    }
    panic!("no free port on loopback");
}

fn raise_descriptor_limit() {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard.min(1 << 16), hard).unwrap();
}
