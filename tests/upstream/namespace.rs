//! A network of its own for one test, where packets can be dropped and names changed.

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use crate::support::output_of;

/// Set in the copy of the test that runs inside the namespace.
const INSIDE: &str = "PGPIN_TEST_NAMESPACE";

const SET_UP: &str = "ip link set lo up && nft add table ip void && \
    nft add chain ip void input '{ type filter hook input priority 0; }' && exec \"$@\"";

/// Runs the calling test again in a namespace of its own, where it runs `body`.
pub fn in_a_namespace(body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let enter = || {
        let mut unshare = Command::new("unshare");
        if !nix::unistd::geteuid().is_root() {
            unshare.args(["--map-current-user", "--keep-caps"]);
        }
        let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
        unshare.args(["--net", "--mount", "sh", "-c", SET_UP, "sh"]).env("PATH", path).env(INSIDE, "1");
        unshare
    };
    let test = thread::current().name().expect("the test's name").to_owned();
    if !enter().arg("true").output().is_ok_and(|output| output.status.success()) {
        // Past the capture of the test's output.
        let warning =
            format!("\nNOT TESTED: {test} needs unshare, ip, nft and the right to make a network namespace\n");
        return std::io::stderr().write_all(warning.as_bytes()).unwrap();
    }
    let output = enter().arg(env::current_exe().unwrap()).args(["--exact", &test, "--nocapture"]).output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{report}");
    assert!(output.status.success() && report.contains("1 passed"));
}

/// Drops every packet to and from a port.
pub fn drop_packets(port: u16) {
    assert_inside();
    for side in ["sport", "dport"] {
        output_of(Command::new("nft").arg(format!("add rule ip void input tcp {side} {port} drop")));
    }
}

/// Gives the machine an address that does not count as loopback.
pub fn add_address(ip: Ipv4Addr) {
    assert_inside();
    output_of(Command::new("ip").args(["address", "add", &ip.to_string(), "dev", "lo"]));
}

/// Makes `file` the hosts file.
pub fn use_hosts(file: &Path) {
    assert_inside();
    output_of(Command::new("mount").arg("--bind").arg(file).arg("/etc/hosts"));
}

fn assert_inside() {
    assert!(env::var_os(INSIDE).is_some(), "only the test's own namespace may be changed");
}
