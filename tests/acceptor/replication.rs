//! Replication connections, which pass through unpooled.

use std::process::Command;

use crate::rig::{launch, wait_for_sleep};
use crate::support::cluster::program;
use crate::support::message::query;
use crate::support::{Cluster, Scratch, eventually_eq, output_of};

const USERS: &str = "users.postgres.password = 'secret'\nusers.app.password = 'secret'\npool_size = 1";

#[test]
fn a_logical_connection_has_its_own_unarmed_backend_and_can_cancel() {
    let db = Cluster::shared().database();
    let pgpin = launch(&db, USERS).start();
    let login = pgpin.login("db").param("replication", "database").param("options", "-c work_mem=5MB");
    assert_eq!(login.refusal().code(), "42501");

    let mut pinned = pgpin.login("db").user("postgres").connect();
    pinned.sql("BEGIN; SELECT 1");
    let mut client = login.user("postgres").protocol(2).connect();
    assert_eq!(client.query("IDENTIFY_SYSTEM").records()[0]["dbname"], db.name);
    assert_eq!((client.sql("SHOW work_mem"), client.sql("SHOW idle_session_timeout")), ("5MB".into(), "0".into()));

    client.send(&[query("SELECT pg_sleep(60)")]);
    wait_for_sleep(&db);
    client.cancel();
    assert_eq!(client.reply().outcome(), "57014");

    let pid = client.sql("SELECT pg_backend_pid()");
    client.crash();
    eventually_eq("WAL senders", "0", || {
        db.admin().sql(format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}"))
    });
}

#[test]
fn postgres_can_check_the_password_of_a_physical_connection() {
    let (cluster, db) = (Cluster::start(), Cluster::shared().database());
    cluster.admin().sql("ALTER ROLE postgres PASSWORD 'its own'");
    let pgpin = launch(&db, &format!("databases.'*'.url = 'postgres://127.0.0.1:{}'", cluster.port)).start();
    let login = || pgpin.login("replication").user("postgres").param("replication", "true");
    assert_eq!(login().password("its own").connect().query("IDENTIFY_SYSTEM").records()[0]["timeline"], "1");
    assert_eq!(login().refusal().code(), "28P01");
}

#[test]
fn a_base_backup_arrives_whole() {
    let cluster = Cluster::start();
    let (db, scratch) = (cluster.database(), Scratch::new());
    // The tools ask for a database called `replication`.
    let pgpin = launch(&db, &format!("{USERS}\ndatabases.'*'.url = 'postgres://127.0.0.1:{}'", db.port)).start();
    let (url, backup) = (format!("postgres://postgres:secret@127.0.0.1:{}", pgpin.port), scratch.join("backup"));
    output_of(Command::new(program("pg_basebackup")).args(["-d", &url, "-N", "-c", "fast", "-D"]).arg(&backup));
    assert!(output_of(Command::new(program("pg_verifybackup")).arg(&backup)).contains("successfully verified"));
}
