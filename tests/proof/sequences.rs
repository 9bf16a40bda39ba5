//! Behind a transaction pooler, `lastval` and `currval` never give another client's value.

use crate::support::message::{extended, query, sync};
use crate::support::{Cluster, PgBouncer, Pgpin, World};

#[test]
fn a_poolers_backend_keeps_its_sequences_to_itself() {
    let database = Cluster::shared().database();
    database.connect().sql("CREATE TABLE parent (id serial); CREATE TABLE child (id serial, parent int)");
    let pooler = PgBouncer::start(database.port, "transaction", 1, "");
    let pgpin = Pgpin::toml(&World::builder(1).config(&database.name, pooler.port));
    let (mut stranger, mut client) = (pooler.connect(&database.name), pgpin.connect(&database.name));
    let adopt = "INSERT INTO child (parent) VALUES (currval('parent_id_seq'))";
    let attempts = [
        vec![query(adopt)],
        vec![[extended(adopt, &[]), sync()].concat()],
        vec![query("BEGIN"), query("INSERT INTO parent VALUES (0)"), query("SELECT lastval()")],
    ];
    for attempt in attempts {
        stranger.sql("INSERT INTO parent DEFAULT VALUES");
        let last = attempt.into_iter().map(|request| client.ask(&[request])).reduce(|_, last| last).unwrap();
        assert_eq!(last.outcome(), "55000");
        client.sql("ROLLBACK");
    }

    client.sql("BEGIN");
    let id = client.sql("INSERT INTO parent DEFAULT VALUES RETURNING id");
    assert_eq!(client.sql(format!("{adopt} RETURNING parent")), id);
    client.send(&[query("COMMIT"), query("SELECT lastval()")]);
    client.reply().ok();
    assert_eq!(client.reply().outcome(), "0A000");
    assert_eq!(client.query("DO $$BEGIN CREATE TEMP TABLE x (); END$$").outcome(), "0A000");
}
