//! Which reads go to a replica, and that their clients cannot tell.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use crate::scene::{self, ROWS, SERVER, Scene, count, expect_only_primary, read_until_on};
use crate::support::message::{bind, close_portal, describe_statement, execute, extended, parse, query, run, sync};
use crate::support::world::WorldBuilder;
use crate::support::{Authority, Cluster, Pgpin, eventually, eventually_eq};

#[test]
fn heavy_reads_go_there_in_every_protocol() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let read = format!("SELECT {SERVER} FROM t WHERE id > $1 GROUP BY 1");
    client.ask(&[parse("named", &read), sync()]).ok();
    let requests = [
        vec![extended(&read, &["0"]), sync()],
        vec![run("named", &["0"]), sync()],
        vec![bind("", "named", &["0"]), execute("", 1), sync()],
        vec![bind("", "named", &["0"]), execute("", 0), close_portal(""), sync()],
    ];
    for request in requests {
        eventually_eq("the server that answers", "replica", || client.ask(&request).value());
    }
    // Some drivers describe each statement in an exchange of its own.
    eventually_eq("the server that answers", "replica", || {
        client.ask(&[parse("", &read), describe_statement(""), sync()]).ok();
        client.ask(&[run("", &["0"]), sync()]).value()
    });
}

#[test]
fn a_read_has_its_clients_settings_and_role_and_reports_no_parameter() {
    let schema =
        "CREATE SCHEMA s; CREATE VIEW s.v AS TABLE t; GRANT USAGE ON SCHEMA s TO tenant; GRANT SELECT ON s.v TO tenant";
    let scene = Scene::with(&["replica"], |builder| builder.schema(schema));
    let (mut plain, mut client) = (scene.reader(), scene.world.login().param("TimeZone", "Asia/Tokyo").connect());
    client.sql("SET search_path = s; SET ROLE tenant; SET app.id = 7");
    let told = client.parameters.clone();
    let read = format!("SELECT {SERVER}, current_user, current_setting('app.id'), to_timestamp(0) FROM v GROUP BY 1");
    eventually("a read on the replica", || {
        let row = client.query(&read).ok().rows().remove(0);
        assert_eq!(row[1..], ["tenant", "7", "1970-01-01 09:00:00+09"]);
        row[0] == "replica"
    });
    assert_eq!(client.parameters, told);
    assert_eq!(client.query("SELECT count(*) FROM public.t").outcome(), "42501");
    read_until_on("replica", &mut plain, ROWS);
    assert_eq!(plain.parameters["in_hot_standby"], "off");
}

#[test]
fn what_is_not_proven_safe_stays_on_the_primary() {
    let schema = "CREATE UNLOGGED TABLE u AS TABLE t; CREATE VIEW over_u AS TABLE u; CREATE SEQUENCE s; \
        CREATE FUNCTION locks() RETURNS bool STABLE LANGUAGE plpgsql AS 'BEGIN RETURN pg_try_advisory_xact_lock(1); END'";
    let scene = Scene::with(&["replica"], |builder| builder.schema(schema).top("convoys = 'forced'"));
    let mut client = scene.reader();
    for rest in [
        "FROM over_u LIMIT 1",
        "FROM s",
        "FROM t LIMIT 1 FOR SHARE",
        "WHERE locks()",
        "WHERE pg_backend_pid() > 0",
        "WHERE current_setting('port') <> ''",
        "WHERE pg_is_in_recovery() IS NOT NULL",
        "FROM pg_stat_user_tables LIMIT 1",
        "FROM pg_class WHERE reltuples IS NOT NULL LIMIT 1",
        "WHERE NOT EXISTS (SELECT FROM pg_get_replication_slots())",
    ] {
        (0..5).for_each(|_| assert_eq!(client.sql(format!("SELECT {SERVER} {rest}")), "primary", "{rest}"));
    }
    for (first, last) in [
        ("BEGIN READ ONLY", "COMMIT"),
        ("SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)"),
        ("CREATE TEMP TABLE own ()", "DROP TABLE own"),
        ("SET default_transaction_isolation = serializable", "RESET ALL"),
    ] {
        client.sql(first);
        expect_only_primary(&mut client, ROWS);
        client.sql(last);
        read_until_on("replica", &mut client, ROWS);
    }
    expect_only_primary(&mut scene.world.login().param("pgpin.pool_mode", "session").connect(), ROWS);
}

#[test]
fn only_the_read_of_a_pipeline_goes_there() {
    let scene = Scene::new();
    let (mut client, mut rows) = (scene.reader(), ROWS);
    let read = query(format!("SELECT {SERVER}, count(*) FROM t"));
    eventually("a first read on the replica", || {
        read_until_on("replica", &mut client, rows);
        client.send(&[read.clone(), query("INSERT INTO t VALUES (0)"), read.clone()]);
        let [before, _, after] = [(); 3].map(|()| client.reply().ok().rows());
        assert_eq!([&before[0][1], &after[0][1]], [&rows.to_string(), &(rows + 1).to_string()]);
        rows += 1;
        before[0][0] == "replica"
    });
}

#[test]
fn a_light_read_goes_there_while_the_primarys_pool_is_busy() {
    let scene = Scene::new();
    let (mut client, mut light) = (scene.reader(), format!("SELECT {SERVER}"));
    // A new shape counts as light.
    let before = scene.world.counter("primary_reads.light");
    assert_eq!(client.sql(&light), "primary");
    assert_eq!(scene.world.counter("primary_reads.light"), before + 1);
    eventually("a light read on the replica", || {
        let crowd = scene.world.crowd("SELECT 1");
        light += ", 1";
        client.send(&[query(&light)]);
        let early = client.reply_within(Duration::from_millis(300));
        drop(crowd);
        early.unwrap_or_else(|| client.reply()).rows()[0][0] == "replica"
    });
}

#[test]
fn a_replica_with_work_outstanding_is_given_less() {
    let scene = Scene::with(&["replica", "second"], |builder| builder);
    let (mut client, mut servers) = (scene.reader(), BTreeSet::new());
    eventually("reads on both", || {
        servers.insert(count(&mut client).0);
        servers.contains("replica") && servers.contains("second")
    });
    let mut waiter = scene.world.connect();
    let _locker = scene.block_on_replica(&mut waiter);
    eventually("a run of reads on the other", || (0..6).all(|_| count(&mut client).0 == "second"));
}

#[test]
fn a_cancel_and_a_statement_timeout_reach_a_read_there() {
    let scene = Scene::new();
    let mut client = scene.reader();
    let _locker = scene.block_on_replica(&mut client);
    client.cancel();
    assert_eq!(client.reply().outcome(), "57014");
    client.sql("SET statement_timeout = 200");
    assert_eq!(client.query("SELECT count(*) FROM gate").outcome(), "57014");
    client.sql("RESET statement_timeout; INSERT INTO t VALUES (0)");
    read_until_on("replica", &mut client, ROWS + 1);
}

#[test]
fn an_error_is_the_primarys() {
    let scene = Scene::with(&["replica"], |builder| builder.top("convoys = 'forced'"));
    let mut client = scene.reader();
    let (mut direct, read) = (scene.world.db.connect(), format!("SELECT {SERVER}::int"));
    eventually("a read that the replica has failed", || {
        for request in [vec![query(&read)], vec![extended(&read, &[]), sync()]] {
            let (reply, expected) = (client.ask(&request), direct.ask(&request));
            assert_eq!(
                (reply.tags(), reply.error().unwrap().message()),
                (expected.tags(), expected.error().unwrap().message())
            );
        }
        scene.replicas[0].log().matches("\"replica\"\n").count() > 4
    });
}

#[test]
fn the_pool_size_holds_on_each_server_and_a_cap_over_all() {
    let scene = Scene::with(&["replica"], |builder| builder.database("max_backends = 7").top("threads = 2"));
    drop(scene.reader());
    let sessions = |server: &Cluster, condition: &str| {
        let sql = format!("SELECT count(*) FROM pg_stat_activity WHERE usename = 'app' AND {condition}");
        server.admin().sql(sql).parse::<usize>().unwrap()
    };
    thread::scope(|scope| {
        let read = || {
            let mut client = scene.world.connect();
            (0..30).for_each(|_| assert_eq!(count(&mut client).1, ROWS));
        };
        let readers: Vec<_> = (0..10).map(|_| scope.spawn(read)).collect();
        while !readers.iter().all(|reader| reader.is_finished()) {
            eventually("the pool's size", || sessions(&scene.replicas[0], "application_name NOT LIKE 'pgpin %'") <= 3);
            thread::sleep(Duration::from_millis(20));
        }
    });
    eventually("the cap", || sessions(&scene.primary, "true") + sessions(&scene.replicas[0], "true") <= 7);
}

#[test]
fn a_cap_that_leaves_no_room_for_the_replicas_control_connection_holds_nobody_up() {
    let adjust = |builder: WorldBuilder| builder.database("max_backends = 5").top("threads = 2").timeout("lease", "6s");
    let scene = Scene::with(&["replica"], adjust);
    // The reader is on the second worker, and pgpin's own chores are on the first.
    let (mut other, mut client) = (scene.world.connect(), scene.reader());
    eventually("a chore with no connection", || {
        assert_eq!(count(&mut client).1, ROWS);
        scene.world.pgpin().log().contains("the control connection failed")
    });
    assert_eq!(other.sql("SELECT 1"), "1");
    read_until_on("replica", &mut client, ROWS);
}

#[test]
fn a_replica_must_offer_the_tls_that_the_primarys_url_requires() {
    let authority = Authority::new();
    let primary = Cluster::builder().conf("test.server = 'primary'").tls(&authority, &authority.server()).start();
    let replica = scene::standby(&primary, "replica");
    scene::configure(&replica, "ssl", "off");
    let builder = scene::builder([replica.port]);
    let world = builder.clone().start_on(&primary);
    let (name, url) = (&world.db.name, format!("/{}\"", world.db.name));
    let pgpin = Pgpin::toml(&builder.config(name, primary.port).replace(&url, &format!("/{name}?sslmode=require\"")));
    let mut client = pgpin.connect(name);
    count(&mut client);
    assert!(pgpin.wait_for_log("a replica serves no reads").contains("TLS"));
    expect_only_primary(&mut client, ROWS);
    scene::configure(&replica, "ssl", "on");
    read_until_on("replica", &mut client, ROWS);
}

#[test]
fn a_reload_adds_and_removes_a_replica() {
    let scene = Scene::new();
    let (mut client, pgpin, name) = (scene.reader(), scene.world.pgpin(), &scene.world.db.name);
    let reload = |ports: &[u16]| {
        pgpin.write("pgpin.toml", &scene::builder(ports.iter().copied()).config(name, scene.primary.port));
        pgpin.console().sql("RELOAD");
    };
    reload(&[]);
    expect_only_primary(&mut client, ROWS);
    let sessions = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'app'";
    eventually_eq("connections to the replica", "0", || scene.replicas[0].admin().sql(sessions));
    reload(&[scene.replicas[0].port]);
    read_until_on("replica", &mut client, ROWS);
}
