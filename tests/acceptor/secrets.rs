//! Passwords and certificates that change while pgpin runs.

use std::fs;
use std::os::unix::fs::symlink;

use crate::rig::{APP, current_user, launch, serve, steps};
use crate::support::{Authority, Client, Cluster, Database, Pgpin, Scratch, eventually};

/// A role of one test's own, as roles belong to the whole server.
struct Role {
    db: Database,
    name: String,
}

impl Role {
    fn new(password: &str) -> Self {
        let db = Cluster::shared().database();
        let name = format!("rotating_{}", fastrand::u32(..));
        db.admin().sql(format!("CREATE ROLE {name} LOGIN PASSWORD '{password}'"));
        Self { db, name }
    }

    fn url(&self, password: &str) -> String {
        format!("postgres://{}{password}@127.0.0.1:{}/{}", self.name, self.db.port, self.db.name)
    }

    /// Changes the password in Postgres, and ends the role's backends.
    fn rotate(&self, password: &str) {
        let (mut admin, name) = (self.db.admin(), &self.name);
        admin.sql(format!("ALTER ROLE {name} PASSWORD '{password}'"));
        admin.sql(format!(
            "SELECT count(pg_terminate_backend(pid, 9000)) FROM pg_stat_activity WHERE usename = '{name}'"
        ));
    }
}

/// Runs a query that certainly needs a new backend.
#[track_caller]
fn user_on_a_new_backend(pgpin: &Pgpin, client: &mut Client) -> String {
    pgpin.console().sql("RECONNECT");
    client.sql("SELECT current_user")
}

#[test]
fn a_refused_login_reads_its_file_again_at_once() {
    for key in ["password_file", "url_file"] {
        let role = Role::new("first");
        let is_url = key == "url_file";
        let text = |password: &str| if is_url { role.url(&format!(":{password}")) } else { format!("{password}\n") };
        let url = if is_url { String::new() } else { format!("databases.db.url = '{}'", role.url("")) };
        let toml = format!("listen = '{{port}}'\nadmins = ['app']\n{APP}\n{url}\ndatabases.db.{key} = 'secret'");
        let pgpin = Pgpin::launch().file("pgpin.toml", &toml).file("secret", &text("first")).arg("pgpin.toml").start();
        let mut client = pgpin.connect("db");
        assert_eq!(client.sql("SELECT current_user"), role.name);
        role.db.admin().sql(format!("ALTER ROLE {} PASSWORD 'second'", role.name));
        pgpin.write("secret", &text("second"));
        assert_eq!(user_on_a_new_backend(&pgpin, &mut client), role.name);
    }
}

#[test]
fn a_user_list_takes_effect_by_itself_and_nothing_else_does() {
    let (db, dir) = (Cluster::shared().database(), Scratch::new());
    // As Kubernetes replaces a secret: a link is turned to another file.
    let publish = |password: &str| {
        symlink(dir.write(password, format!("\"web\" \"{password}\"\n\"app\" \"secret\"")), dir.join("next")).unwrap();
        fs::rename(dir.join("next"), dir.join("users")).unwrap();
    };
    publish("first");
    let lines = format!("admins = ['app']\ndatabases.db.url = '{}'\nauth.file = {:?}", db.url(), dir.join("users"));
    let pgpin = launch(&db, &format!("{lines}\nauth.hba_file = 'hba'")).file("hba", "host all all all md5").start();
    let web = |password| pgpin.login("db").user("web").password(password);
    let mut old = web("first").connect();
    pgpin.console().sql("SET login_notice = 'kept'");
    pgpin.write("pgpin.toml", "half an edit");
    pgpin.write("hba", "host all all all reject");

    publish("second");
    eventually("the new password", || web("second").try_connect().is_ok());
    assert_eq!(web("first").refusal().code(), "28P01");
    assert_eq!(web("second").connect().greeting.tagged(b'N').count(), 1);
    assert_eq!(old.sql("SELECT 1"), "1");

    fs::write(dir.join("users"), "not a user list").unwrap();
    pgpin.wait_for_log("the old one stays");
    assert_eq!(current_user(&web("second")), "app");
}

#[test]
fn a_certificate_takes_effect_by_itself() {
    let (first, second) = (Authority::new(), Authority::new());
    let (served, next) = (first.server(), second.server());
    let (pgpin, _db) = serve(&format!("{APP}\ntls = {{ cert = {:?}, key = {:?} }}", served.cert_path, served.key_path));
    let gets_in = |authority: &Authority| pgpin.login("db").tls(authority.client_config(None)).try_connect().is_ok();
    fs::copy(&next.cert_path, &served.cert_path).unwrap();
    pgpin.wait_for_log("is not the key of");
    assert!(gets_in(&first));
    fs::copy(&next.key_path, &served.key_path).unwrap();
    eventually("the new certificate", || gets_in(&second));
}

#[test]
fn a_bad_key_does_not_keep_a_withdrawn_authority_trusted() {
    let (authority, other) = (Authority::new(), Authority::new());
    let (served, own) = (authority.server(), authority.issue("app", &[]));
    let tls = format!(
        "tls = {{ cert = {:?}, key = {:?}, ca = 'ca', mode = 'verify-ca' }}",
        served.cert_path, served.key_path
    );
    let db = Cluster::shared().database();
    let pgpin =
        launch(&db, &format!("{APP}\n{tls}")).file("ca", &fs::read_to_string(&authority.cert_path).unwrap()).start();
    let gets_in = |certificate| pgpin.login("db").tls(authority.client_config(Some(certificate))).try_connect().is_ok();
    assert!(gets_in(&own));
    fs::write(&served.key_path, "").unwrap();
    fs::copy(&other.cert_path, pgpin.dir.join("ca")).unwrap();
    let next = other.issue("app", &[]);
    eventually("the new authority", || gets_in(&next));
    assert!(!gets_in(&own));
}

#[test]
fn a_servers_new_authority_is_read_whatever_its_time_of_modification() {
    let (authority, other) = (Authority::new(), Authority::new());
    let cluster = Cluster::builder().tls(&authority, &authority.server()).start();
    let db = cluster.database();
    let url = format!("postgres://127.0.0.1:{}/{}?sslmode=verify-ca&sslrootcert=root", db.port, db.name);
    let pgpin = launch(&db, &format!("admins = ['app']\n{APP}\ndatabases.db.url = '{url}'"));
    let pgpin = pgpin.file("root", &fs::read_to_string(&authority.cert_path).unwrap()).start();
    let (mut client, root) = (pgpin.connect("db"), pgpin.dir.join("root"));
    let modified = root.metadata().unwrap().modified().unwrap();
    let install = |text: &str| {
        let next = pgpin.write("next", text);
        fs::File::open(&next).unwrap().set_modified(modified).unwrap();
        fs::rename(next, &root).unwrap();
    };
    install("not a certificate");
    assert_eq!(user_on_a_new_backend(&pgpin, &mut client), "app");
    install(&fs::read_to_string(&other.cert_path).unwrap());
    eventually("a refusal of the server", || {
        pgpin.console().sql("RECONNECT");
        client.query("SELECT 1").error().is_some_and(|error| error.message().contains("TLS"))
    });
}

#[test]
fn a_file_that_could_not_be_used_is_read_again_after_a_refusal() {
    let (role, authority) = (Role::new("first"), Authority::new());
    let toml = format!("listen = '{{port}}'\n{APP}\ndatabases.db.url_file = 'url'");
    let pgpin = Pgpin::launch().file("pgpin.toml", &toml).file("url", &role.url(":first")).arg("pgpin.toml").start();
    role.rotate("second");
    pgpin.write("url", &format!("{}?sslrootcert=root", role.url(":second")));
    pgpin.wait_for_log("the old one stays");
    fs::copy(&authority.cert_path, pgpin.dir.join("root")).unwrap();
    eventually("a login", || pgpin.login("db").try_connect().is_ok());
}

#[test]
fn a_commands_output_is_kept_until_postgres_refuses_it() {
    let token = |number: u8| format!("hunter2-{number}-{}", "x".repeat(900));
    let role = Role::new(&token(1));
    // The argument would run if a shell read it.
    let command = r#"["sh", "-c", "echo \"$0\" >> runs; cat token; cat token >&2", "$(false); a b"]"#;
    let lines = format!("admins = ['app']\n{APP}\ndatabases.db.url = '{}'", role.url(""));
    let pgpin = launch(&role.db, &format!("{lines}\ndatabases.db.password_command = {command}"));
    let pgpin = pgpin.file("token", &token(1)).start();
    let runs = || fs::read_to_string(pgpin.dir.join("runs")).unwrap();
    let mut client = pgpin.connect("db");
    assert_eq!(user_on_a_new_backend(&pgpin, &mut client), role.name);
    assert_eq!(runs(), "$(false); a b\n");

    pgpin.write("token", &token(2));
    role.db.admin().sql(format!("ALTER ROLE {} PASSWORD '{}'", role.name, token(2)));
    assert_eq!(user_on_a_new_backend(&pgpin, &mut client), role.name);
    assert_eq!(runs().lines().count(), 2);
    assert!(!pgpin.log().contains("hunter2"));
}

#[test]
fn a_bad_file_holds_back_no_other_secret() {
    for source in ["password_file = 'token'", "password_command = 'cat token'"] {
        let (role, authority) = (Role::new("first"), Authority::new());
        let certificate = authority.server();
        let (cert, key) = (&certificate.cert_path, &certificate.key_path);
        let lines = format!(
            "admins = ['app']\n{APP}\nusers.gone.password_file = 'gone'\ndatabases.db.url = '{}'\ndatabases.db.{source}\n\
             tls = {{ cert = {cert:?}, key = {key:?}, mode = 'prefer' }}",
            role.url("")
        );
        let pgpin = launch(&role.db, &lines).file("token", "first").file("gone", "kept").start();
        let mut client = pgpin.connect("db");
        fs::remove_file(pgpin.dir.join("gone")).unwrap();
        fs::write(key, "").unwrap();
        pgpin.write("token", "second");
        role.db.admin().sql(format!("ALTER ROLE {} PASSWORD 'second'", role.name));
        assert_eq!(user_on_a_new_backend(&pgpin, &mut client), role.name);
        assert_eq!(current_user(&pgpin.login("db").user("gone").password("kept")), role.name);
        pgpin.wait_for_log("the old one stays");
    }
}

#[test]
fn a_new_process_whose_command_fails_leaves_the_old_one_serving() {
    let db = Cluster::shared().database();
    let lines = "users.app.password_command = 'cat token'";
    let old = launch(&db, lines).file("token", "secret").start();
    assert!(!launch(&db, lines).port(old.port).arg("--takeover").spawn().process.wait().success());
    assert_eq!(current_user(&old.login("db")), "app");
}

#[test]
fn a_command_starts_with_no_signal_blocked() {
    let db = Cluster::shared().database();
    let command = r#"["sed", "-n", "s/^SigBlk:.//p", "/proc/self/status"]"#;
    let pgpin = launch(&db, &format!("{APP}\nadmins = ['mask']\nusers.mask.password_command = {command}")).start();
    pgpin.login("pgpin").user("mask").password("0000000000000000").connect();
}

#[test]
fn a_failing_command_is_named_and_tried_again() {
    let role = Role::new("first");
    let lines = format!("{APP}\ndatabases.db.url = '{}'\ndatabases.db.password_command = 'cat token'", role.url(""));
    let pgpin = launch(&role.db, &lines).start();
    let refusal = pgpin.login("db").refusal();
    assert!(format!("{refusal:?}").contains("password_command cat failed: exit status: 1"), "{refusal:?}");
    let check = Pgpin::command().current_dir(pgpin.dir.path()).args(["check", "pgpin.toml"]).output().unwrap();
    assert!(!check.status.success() && String::from_utf8_lossy(&check.stderr).contains("token"));

    pgpin.write("token", "first\n");
    eventually("a login", || pgpin.login("db").try_connect().is_ok());
}

#[test]
fn a_command_that_hangs_holds_up_no_other_database() {
    let role = Role::new("first");
    let script = "if [ -e slow ]; then touch began; while [ -e slow ]; do sleep 0.05; done; fi; cat token";
    let lines =
        format!("{APP}\ndatabases.slow = {{ url = '{}', password_command = ['sh', '-c', '{script}'] }}", role.url(""));
    let pgpin = launch(&role.db, &lines).file("token", "first").start();
    pgpin.write("slow", "");
    role.rotate("second");
    let login = pgpin.login("slow");
    let waiting = std::thread::spawn(move || current_user(&login));
    eventually("the command", || pgpin.dir.join("began").exists());
    assert_eq!(current_user(&pgpin.login("db")), "app");
    pgpin.write("token", "second");
    fs::remove_file(pgpin.dir.join("slow")).unwrap();
    assert_eq!(waiting.join().unwrap(), role.name);
}

#[test]
fn both_of_a_users_passwords_work_before_and_after_postgres_changes() {
    for (method, is_hashed, exchange) in
        [("scram-sha-256", false, 10), ("scram-sha-256", true, 10), ("md5", false, 5), ("plain", false, 3)]
    {
        let role = Role::new("old");
        let name = &role.name;
        let previous = if is_hashed { Cluster::shared().verifier(name) } else { "old".into() };
        let user = format!("users.{name} = {{ password = 'new', previous_password = '{previous}' }}");
        let pgpin = launch(&role.db, &format!("admins = ['app']\n{APP}\nauth.method = '{method}'\n{user}")).start();
        let login = |password| pgpin.login("db").user(name).password(password);
        // A verifier cannot open a backend, so Postgres must have the new password first.
        for is_rotated in [false, true].into_iter().skip(is_hashed.into()) {
            if is_rotated {
                role.db.admin().sql(format!("ALTER ROLE {name} PASSWORD 'new'"));
            }
            for password in ["old", "new"] {
                let mut client = login(password).connect();
                assert_eq!((steps(&client)[0], &user_on_a_new_backend(&pgpin, &mut client)), (exchange, name));
            }
            assert_eq!(login("other").refusal().code(), "28P01");
        }
    }
}

#[test]
fn a_command_inherits_no_socket_and_may_leave_a_child_behind() {
    let db = Cluster::shared().database();
    let script = "ls -l /proc/$$/fd >> {dir}/open; (while kill -0 $PPID; do sleep 0.1; done) & echo secret";
    let lines = format!("users.app.password_command = ['sh', '-c', '{script}']");
    let old = launch(&db, &lines).start();
    let new = launch(&db, &lines).port(old.port).arg("--takeover").spawn();
    old.wait_for_log("has taken over");
    assert_eq!(current_user(&new.login("db")), "app");
    let open = fs::read_to_string(new.dir.join("open")).unwrap();
    assert!(open.contains("/dev/null") && !open.contains("socket"), "{open}");
}
