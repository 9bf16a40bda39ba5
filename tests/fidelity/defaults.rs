//! A session keeps the defaults that its role and database had when it logged in.

use crate::support::message::query;
use crate::support::{World, eventually_eq};

const SHOW: &str = "SELECT concat_ws(' ', current_setting('TimeZone'), current_setting('search_path'), current_user,
    current_setting('app.region', true))";

#[test]
fn new_defaults_reach_new_sessions_only() {
    let world = World::new(1);
    let name = &world.db.name;
    let changes = [
        format!("ALTER DATABASE {name} SET app.region = north"),
        format!("ALTER DATABASE {name} SET TimeZone = 'Asia/Tokyo'"),
        format!("ALTER ROLE app IN DATABASE {name} SET search_path = other"),
        format!("ALTER ROLE app IN DATABASE {name} SET role = tenant"),
        format!("ALTER DATABASE {name} SET app.region = south"),
        format!("ALTER ROLE app IN DATABASE {name} RESET ALL"),
    ];
    let mut sessions = Vec::new();
    for change in changes {
        world.observe(&change);
        let mut direct = world.db.connect();
        eventually_eq("a new session", direct.sql(SHOW), || world.connect().sql(SHOW));
        sessions.push((direct, world.connect()));
        for (direct, proxied) in &mut sessions {
            for sql in [SHOW, "SET TimeZone = 'Europe/Paris'", "RESET ALL", SHOW, "DISCARD ALL", SHOW] {
                assert_eq!(proxied.sql(sql), direct.sql(sql), "{sql} after {change}");
            }
            assert_eq!(proxied.parameters["TimeZone"], direct.parameters["TimeZone"]);
        }
    }
}

#[test]
fn a_session_that_would_see_a_newer_custom_default_is_told_to_reconnect() {
    let world = World::new(1);
    let mut old = world.connect();
    old.sql("SELECT 1");
    world.observe(&format!("ALTER DATABASE {} SET app.region = north", world.db.name));
    eventually_eq("a new session", "north", || world.connect().sql("SELECT current_setting('app.region', true)"));
    assert_eq!(old.sql("SELECT nullif(current_setting('app.region', true), '') IS NULL"), "t");
    let error = old.refusal(&[query("SHOW app.region")]);
    assert_eq!((error.code(), error.severity()), ("57P01", "FATAL"));
}
