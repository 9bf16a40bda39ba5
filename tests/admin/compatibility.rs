//! PgBouncer's views: the same columns as the real one has, and figures that mean the same.

use crate::support::message::query;
use crate::support::{PgBouncer, World, eventually, eventually_eq};
use crate::{cells, named, row, show};

const VIEWS: [&str; 19] = [
    "POOLS",
    "CLIENTS",
    "SERVERS",
    "SOCKETS",
    "ACTIVE_SOCKETS",
    "STATS",
    "STATS_TOTALS",
    "STATS_AVERAGES",
    "TOTALS",
    "DATABASES",
    "USERS",
    "LISTS",
    "CONFIG",
    "STATE",
    "VERSION",
    "PEERS",
    "MEM",
    "DNS_HOSTS",
    "DNS_ZONES",
];

/// An older PgBouncer, such as the distribution's, has some of the columns. From 1.25 on, the order must match too.
#[test]
fn views_have_pgbouncers_columns_and_types() {
    let world = World::new(1);
    let real = PgBouncer::start(world.db.port, "transaction", 1, "");
    let (mut ours, mut theirs) = (world.pgpin().connect("pgbouncer"), real.connect("pgbouncer"));
    let minor: u32 = theirs.parameters["server_version"].split('.').nth(1).unwrap().parse().unwrap();
    for view in VIEWS.into_iter().filter(|view| minor >= 19 || !["STATE", "PEERS"].contains(view)) {
        let (ours, theirs) = (ours.query(format!("SHOW {view}")), theirs.query(format!("SHOW {view}")));
        let (mut columns, mut expected) = (ours.ok().columns(), theirs.ok().columns());
        // The one column that PgBouncer has renamed.
        expected.iter_mut().filter(|(name, _)| name == "reserve_pool").for_each(|(name, _)| *name += "_size");
        columns.retain(|column| expected.contains(column));
        if minor < 25 {
            columns.sort();
            expected.sort();
        }
        assert_eq!(columns, expected, "SHOW {view}");
        if ["TOTALS", "LISTS", "STATE"].contains(&view) {
            let names: Vec<_> = ours.rows().into_iter().map(|mut row| row.remove(0)).collect();
            assert!(theirs.rows().iter().all(|row| names.contains(&row[0])), "SHOW {view}: {:?}", theirs.rows());
        }
    }
}

#[test]
fn a_full_pool_looks_as_it_does_in_pgbouncer() {
    let world = World::new(1);
    let real = PgBouncer::start(world.db.port, "transaction", 1, "");
    let name = world.db.name.as_str();
    let pictures = [(world.login(), world.pgpin().console()), (real.login(name), real.connect("pgbouncer"))];
    let [ours, theirs] = pictures.map(|(login, mut console)| {
        let (_idle, mut busy, mut waiting) = (login.connect(), login.connect(), login.connect());
        busy.sql("BEGIN; SELECT 1");
        waiting.send(&[query("SELECT 1")]);
        eventually("a waiter", || row(&mut console, "POOLS", "database", name)["cl_waiting"] == "1");
        let pool = row(&mut console, "POOLS", "database", name);
        let server = row(&mut console, "SERVERS", "database", name);
        let linked = row(&mut console, "CLIENTS", "ptr", &server["link"]);
        assert_eq!(linked["link"], server["ptr"]);
        assert_eq!(server["remote_pid"], busy.sql("SELECT pg_backend_pid()"));
        let waiter = row(&mut console, "CLIENTS", "state", "waiting");
        assert_eq!(waiter["port"], waiting.socket().local_addr().unwrap().as_socket().unwrap().port().to_string());
        let database = row(&mut console, "DATABASES", "name", name);
        [
            cells(&pool, ["user", "cl_active", "sv_active", "sv_idle", "pool_mode"]).join(" "),
            cells(&server, ["type", "user", "state", "addr", "port", "close_needed", "tls"]).join(" "),
            cells(&linked, ["type", "user", "state", "addr", "local_addr"]).join(" "),
            cells(&database, ["host", "port", "database", "force_user", "pool_size", "current_connections"]).join(" "),
        ]
    });
    assert_eq!(ours, theirs);
}

#[test]
fn statistics_count_what_clients_did() {
    let world = World::builder(2).top(r#"stats_period = "1s""#).start();
    let (mut client, mut console) = (named(&world, "web"), world.pgpin().console());
    for sql in ["SELECT 1", "BEGIN", "SELECT pg_sleep(0.02)", "COMMIT"] {
        client.sql(sql);
    }
    let stats = row(&mut console, "STATS", "database", &world.db.name);
    assert_eq!(cells(&stats, ["total_xact_count", "total_query_count", "total_client_login_count"]), ["2", "4", "1"]);
    assert!(stats["total_query_time"].parse::<u64>().unwrap() >= 10_000, "{stats:?}");
    assert_eq!(row(&mut console, "COUNTERS", "name", "queries")["value"], "4");
    assert_eq!(row(&mut console, "USERS", "name", "app")["current_client_connections"], "2");
    eventually_eq("the average once all is quiet", "0", || {
        row(&mut console, "STATS_AVERAGES", "database", &world.db.name)["query_time"].clone()
    });
    assert!(show(&mut console, "CONFIG").iter().all(|setting| !setting["value"].contains("secret")));
}
