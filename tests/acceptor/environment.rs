//! libpq's variables and files, in front of a real server. psql is the oracle.

use std::fs::{self, Permissions};
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::rig::current_user;
use crate::support::cluster::program;
use crate::support::{Authority, Cluster, Pgpin, Scratch};

fn serve(url: &str, variables: &[(&str, &str)]) -> Pgpin {
    let launch = Pgpin::launch().env("DATABASE_URL", url).env("PGPIN_LISTEN", "{port}");
    variables.iter().fold(launch, |launch, (name, value)| launch.env(name, value)).start()
}

#[test]
fn a_variable_that_asks_for_protection_stops_the_login_as_it_stops_psql() {
    let db = Cluster::shared().database();
    let tcp = format!("host=127.0.0.1 port={} user=app dbname={}", db.port, db.name);
    let unix = tcp.replace("127.0.0.1", Cluster::shared().socket_dir().to_str().unwrap());
    for (url, name, value, gets_in) in [
        (&tcp, "PGSSLMODE", "prefer", true),
        (&tcp, "PGSSLMODE", "require", false),
        (&tcp, "PGREQUIRESSL", "1", false),
        (&tcp, "PGCHANNELBINDING", "require", false),
        (&tcp, "PGREQUIREPEER", "stranger", true),
        (&unix, "PGREQUIREPEER", "stranger", false),
    ] {
        let variables = [("PGPASSWORD", "secret"), (name, value)];
        let psql = Command::new(program("psql")).args([url, "-Xc", ""]).envs(variables).output().unwrap();
        let pgpin = serve(url, &variables).login(&db.name).try_connect();
        assert_eq!([pgpin.is_ok(), psql.status.success()], [gets_in; 2], "{name}={value}");
    }
}

#[test]
fn require_auth_keeps_the_password_from_a_server_that_asks_in_another_way() {
    let cluster = Cluster::builder().hba("host all app 127.0.0.1/32 password").start();
    let url = format!("postgres://app:secret@127.0.0.1:{}/postgres", cluster.port);
    for allowed in ["password", "md5,password", "!md5,!none"] {
        assert_eq!(current_user(&serve(&url, &[("PGREQUIREAUTH", allowed)]).login("postgres")), "app");
    }
    for allowed in ["scram-sha-256", "none", "!password"] {
        let refusal = serve(&url, &[("PGREQUIREAUTH", allowed)]).login("postgres").refusal();
        assert!(refusal.message().contains("cleartext password, which require_auth"), "{}", refusal.message());
    }
}

#[test]
fn pgoptions_and_the_password_file_reach_the_server_and_let_nobody_in() {
    let (db, home) = (Cluster::shared().database(), Scratch::new());
    fs::set_permissions(home.write(".pgpass", "*:*:*:*:secret\n"), Permissions::from_mode(0o600)).unwrap();
    let variables = [("HOME", home.path().to_str().unwrap()), ("PGOPTIONS", "-c work_mem=7MB"), ("PGUSER", "postgres")];
    for user in ["app@", ""] {
        let pgpin = serve(&format!("postgres://{user}127.0.0.1:{}", db.port), &variables);
        let login = pgpin.login(&db.name);
        assert_eq!(login.connect().sql("SELECT current_user || current_setting('work_mem')"), "app7MB");
        assert_eq!(login.password("wrong").refusal().code(), "28P01");
    }
}

#[test]
fn hostaddr_is_dialled_and_the_host_is_verified() {
    let authority = Authority::new();
    let cluster = Cluster::builder().tls(&authority, &authority.issue("db.invalid", &["db.invalid"])).start();
    let rest = format!("hostaddr=127.0.0.1 port={} user=app password=secret sslmode=verify-full", cluster.port);
    let root = [("PGSSLROOTCERT", authority.cert_path.to_str().unwrap())];
    let gets_in = |host| serve(&format!("host={host} {rest}"), &root).login("postgres").try_connect().is_ok();
    assert_eq!(["db.invalid", "other.invalid"].map(gets_in), [true, false]);
}

#[test]
fn a_providers_endpoint_is_in_the_startup_packet() {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let url =
        format!("postgres://app:secret@{}/db?sslmode=disable&options=endpoint%3Dep-1", proxy.local_addr().unwrap());
    let pgpin = serve(&url, &[]);
    let login = pgpin.login("db");
    let client = std::thread::spawn(move || login.try_connect().is_ok());
    let (mut stream, mut len) = (proxy.accept().unwrap().0, [0; 4]);
    stream.read_exact(&mut len).unwrap();
    let mut packet = vec![0; u32::from_be_bytes(len) as usize - 4];
    stream.read_exact(&mut packet).unwrap();
    assert!(String::from_utf8_lossy(&packet).contains("options\0endpoint=ep-1"), "{}", packet.escape_ascii());
    drop((stream, proxy));
    assert!(!client.join().unwrap());
}
