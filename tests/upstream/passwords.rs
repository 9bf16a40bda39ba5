//! A role that is locked out, or whose password has changed, while pgpin has backends for it.

use pgpin::upstream::PasswordId;

use crate::dialer::{Dialer, password, url};
use crate::support::{Client, Cluster, Login, PASSWORD, Pgpin, eventually, eventually_eq};

struct Scene {
    dialer: Dialer,
    admin: Client,
    _cluster: Cluster,
}

impl Scene {
    fn new() -> Self {
        let cluster = Cluster::start();
        Self { dialer: Dialer::new(&url(cluster.port, "postgres")), admin: cluster.admin(), _cluster: cluster }
    }

    /// As a client's login does it.
    fn log_in(&self, text: &str) -> PasswordId {
        self.dialer.upstream.set_credential(password(text));
        self.dialer.run(self.dialer.upstream.confirm_password()).unwrap()
    }

    fn change_password(&mut self, text: &str) {
        self.admin.sql(format!("ALTER ROLE app PASSWORD '{text}'"));
    }
}

#[test]
fn an_old_password_lasts_as_long_as_the_pools_backends() {
    let mut scene = Scene::new();
    let upstream = scene.dialer.upstream.clone();
    let first = scene.log_in(PASSWORD);
    let _backend = scene.dialer.dial().unwrap();
    upstream.note_terminated();
    let _backend = scene.dialer.dial().unwrap();
    scene.change_password("second");
    let second = scene.log_in("second");
    assert!(!upstream.is_revoked(first), "a rotation alone");
    upstream.note_terminated();
    assert!(upstream.is_revoked(first) && !upstream.is_revoked(second), "a termination after the new login");

    let backend = scene.dialer.dial().unwrap();
    scene.change_password("third");
    upstream.note_terminated();
    let third = scene.log_in("third");
    assert!(upstream.is_revoked(second) && !upstream.is_revoked(third), "a termination before the new login");
    assert!(upstream.epoch() > backend.epoch);

    scene.change_password("fourth");
    assert_eq!(scene.dialer.refusal().code().to_string(), "28P01");
    assert!(upstream.is_revoked(third) && !upstream.is_revoked(PasswordId::UNRELATED), "no new login");
}

/// Postgres takes the first of these for the second, as it takes any of a cloud provider's tokens.
#[test]
fn passwords_that_are_valid_together_do_not_end_each_other() {
    let scene = Scene::new();
    let ids = ["secre\u{ad}t", PASSWORD, "s\u{ad}ecret"].map(|text| scene.log_in(text));
    scene.dialer.upstream.note_terminated();
    assert!(!ids.into_iter().any(|id| scene.dialer.upstream.is_revoked(id)));
}

#[test]
fn a_login_is_refused_as_postgres_would_refuse_it() {
    let cluster = Cluster::start();
    let db = cluster.database();
    let pgpin = Pgpin::url(&url(cluster.port, &db.name));
    let mut open = pgpin.connect(&db.name);
    open.sql("BEGIN; SELECT 1");
    let outcome = |login: Login| {
        let refusal = login.try_connect().err();
        refusal.map(|failure| (failure.error().code().to_owned(), failure.error().message().to_owned()))
    };
    for (lock_out, undo) in [
        ("ALTER ROLE app CONNECTION LIMIT 0", "ALTER ROLE app CONNECTION LIMIT -1"),
        ("ALTER DATABASE {db} CONNECTION LIMIT 0", "ALTER DATABASE {db} CONNECTION LIMIT -1"),
        ("ALTER ROLE app NOLOGIN", "ALTER ROLE app LOGIN"),
        ("ALTER DATABASE {db} ALLOW_CONNECTIONS false", "ALTER DATABASE {db} ALLOW_CONNECTIONS true"),
    ] {
        cluster.admin().sql(lock_out.replace("{db}", &db.name));
        let direct = outcome(db.login());
        assert!(direct.is_some());
        eventually_eq(lock_out, direct, || outcome(pgpin.login(&db.name)));
        assert_eq!(outcome(pgpin.login(&db.name)), outcome(db.login()), "{lock_out}");
        cluster.admin().sql(undo.replace("{db}", &db.name));
        eventually_eq(undo, None, || outcome(pgpin.login(&db.name)));
    }
    assert_eq!(open.sql("SELECT 1"), "1");
}

#[test]
fn a_new_password_and_a_termination_end_the_old_sessions_for_good() {
    let cluster = Cluster::start();
    let db = cluster.database();
    let (pgpin, mut admin) = (Pgpin::url(&url(cluster.port, &db.name)), cluster.admin());
    let log_in = |password: &str| {
        let mut client = pgpin.login(&db.name).password(password).connect();
        client.sql("SELECT 1");
        client
    };
    let terminate = |admin: &mut Client| {
        let noticed = || pgpin.log().matches("due to administrator command").count();
        let before = noticed();
        admin.sql("SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE usename = 'app'");
        eventually("pgpin to notice", || noticed() > before);
    };
    let is_ended = |client: &mut Client| client.try_query("SELECT 1").is_err();

    let mut first = [log_in(PASSWORD), log_in(PASSWORD)];
    admin.sql("ALTER ROLE app PASSWORD 'second'");
    terminate(&mut admin);
    let mut second = log_in("second");
    assert!(first.iter_mut().all(is_ended));

    admin.sql("ALTER ROLE app PASSWORD 'third'");
    let mut third = log_in("third");
    assert_eq!(second.sql("SELECT 1"), "1", "a rotation alone");
    terminate(&mut admin);
    assert!(is_ended(&mut second));
    assert_eq!(third.sql("SELECT 1"), "1");
}
