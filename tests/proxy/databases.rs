//! Statements that need a database to be empty work although pgpin has free backends in it, as test runners need.

use crate::support::{Client, Cluster, PASSWORD, Pgpin, eventually, eventually_eq};

struct Runner {
    pgpin: Pgpin,
    maintenance: Client,
}

impl Runner {
    fn new(threads: usize) -> Self {
        let pgpin = Pgpin::toml(&format!(
            "listen = [\"127.0.0.1:{{port}}\"]\nthreads = {threads}\n[databases.\"*\"]\nurl = \"postgres://127.0.0.1:{}\"\n\
             [users.app]\npassword = \"{PASSWORD}\"\n[users.other]\npassword = \"{PASSWORD}\"\n",
            Cluster::shared().port
        ));
        Self { maintenance: pgpin.connect("postgres"), pgpin }
    }

    /// Creates a database, and leaves free backends of two roles in it.
    fn create_and_use(&mut self, name: &str) {
        self.maintenance.sql(format!(r#"CREATE DATABASE "{name}" TEMPLATE template0"#));
        let mut clients = ["app", "app", "other"].map(|user| self.pgpin.login(name).user(user).connect());
        clients[0].sql("CREATE TABLE t AS SELECT 5");
        clients.iter_mut().for_each(|client| drop(client.sql("BEGIN; SELECT pg_try_advisory_lock(7)")));
        clients.into_iter().for_each(Client::close);
    }
}

#[test]
fn a_database_is_dropped_and_created_again() {
    for threads in [1, 2] {
        let mut runner = Runner::new(threads);
        for (name, drop) in
            [("dropped", "DROP DATABASE Dropped"), ("Odd name", r#"drop database if exists "Odd name";"#)]
        {
            runner.create_and_use(name);
            runner.maintenance.sql(drop);
            eventually("a refused login", || runner.pgpin.login(name).try_connect().is_err());
            assert_eq!(runner.pgpin.login(name).refusal().code(), "3D000");
            runner.create_and_use(name);
            runner.maintenance.sql_with(drop, &[]);
        }
    }
}

#[test]
fn a_database_is_renamed_and_used_as_a_template() {
    let mut runner = Runner::new(1);
    runner.create_and_use("original");
    runner.maintenance.sql("CREATE DATABASE copied WITH OWNER app TEMPLATE = original");
    for name in ["copied", "original"] {
        assert_eq!(runner.pgpin.connect(name).sql("TABLE t"), "5");
    }
    runner.maintenance.sql("ALTER DATABASE original RENAME TO renamed");
    assert_eq!(runner.pgpin.connect("renamed").sql("TABLE t"), "5");
    assert_eq!(runner.pgpin.login("original").refusal().code(), "3D000");
    runner.maintenance.sql(
        "DO $$BEGIN ALTER DATABASE copied RENAME TO old; IF true THEN EXECUTE 'ALTER DATABASE renamed RENAME TO new'; END IF; END$$",
    );
    for name in ["old", "new"] {
        assert_eq!(runner.pgpin.connect(name).sql("TABLE t"), "5");
    }
}

#[test]
fn a_client_that_holds_something_keeps_its_database() {
    let mut runner = Runner::new(1);
    runner.create_and_use("occupied");
    let mut owner = runner.pgpin.connect("occupied");
    eventually_eq("the lock", "t", || owner.sql("SELECT pg_try_advisory_lock(7)"));
    runner.maintenance.sql("SET statement_timeout = '500ms'");
    assert_eq!(runner.maintenance.query("DROP DATABASE occupied").outcome(), "57014");
    assert_eq!(owner.sql("SELECT pg_advisory_unlock(7)"), "t");
    assert_eq!(runner.pgpin.connect("occupied").sql("TABLE t"), "5");
}

#[test]
fn a_role_that_may_not_drop_a_database_closes_none_of_its_backends() {
    let mut runner = Runner::new(1);
    runner.maintenance.sql("CREATE DATABASE guarded TEMPLATE template0");
    let mut resident = runner.pgpin.connect("guarded");
    let pid = resident.sql("SELECT pg_backend_pid()");
    let mut stranger = runner.pgpin.login("postgres").user("other").connect();
    assert_eq!(stranger.query("DROP DATABASE guarded").outcome(), "42501");
    stranger.sql("SELECT pg_sleep(0.3)");
    assert_eq!(resident.sql(format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}")), "1");
}

#[test]
fn a_namesake_on_another_server_keeps_its_backends() {
    let clusters = [Cluster::start(), Cluster::start()];
    let [here, there] = clusters.each_ref().map(|cluster| format!("postgres://127.0.0.1:{}", cluster.port));
    let pgpin = Pgpin::toml(&format!(
        "listen = ['127.0.0.1:{{port}}']\n[users.app]\npassword = '{PASSWORD}'\n[databases.twin]\nurl = '{here}/twin'\n\
         [databases.there]\nurl = '{there}/postgres'"
    ));
    clusters.iter().for_each(|cluster| drop(cluster.admin().sql("CREATE DATABASE twin OWNER app")));
    let mut resident = pgpin.connect("twin");
    let pid = resident.sql("SELECT pg_backend_pid()");
    let mut owner = pgpin.connect("there");
    // In a transaction it fails, so the database is still there when pgpin asks who owns it.
    assert_eq!(owner.query("SELECT 1; DROP DATABASE twin").outcome(), "25001");
    owner.sql("SELECT pg_sleep(0.3)");
    assert_eq!(resident.sql(format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}")), "1");
}
