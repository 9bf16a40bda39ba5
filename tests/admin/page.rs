//! The status page, in a real browser.

use std::env;
use std::process::Command;

use crate::http::request;
use crate::named;
use crate::support::message::query;
use crate::support::{PASSWORD, Scratch, World, eventually, eventually_eq};

/// The document as Chromium (`CHROMIUM_BIN`, or the one on the path) has built it, and what it logged meanwhile.
fn browse(world: &World, path: &str) -> (String, String) {
    let profile = Scratch::new();
    let mut command = Command::new(env::var_os("CHROMIUM_BIN").unwrap_or_else(|| "chromium".into()));
    command.args(["--headless", "--disable-gpu", "--no-first-run", "--enable-logging=stderr", "--dump-dom"]);
    command.args(["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]);
    command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    command.arg(format!("--user-data-dir={}", profile.path().display()));
    if nix::unistd::geteuid().is_root() {
        command.arg("--no-sandbox");
    }
    let output = command.arg(format!("http://127.0.0.1:{}{path}", world.pgpin().http_port)).output().expect("Chromium");
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{log}");
    (String::from_utf8(output.stdout).unwrap(), log)
}

fn section<'a>(document: &'a str, id: &str) -> &'a str {
    document.split_once(&format!(r#"<section id="{id}">"#)).unwrap().1.split_once("</section>").unwrap().0
}

#[test]
fn a_browser_shows_pools_locks_and_the_tree_of_blockers() {
    let world = World::builder(5).schema("CREATE TABLE orders ()").timeout("idle_blocker", "off").start();
    let (mut idler, mut reader) = (named(&world, "idler"), named(&world, "reader"));
    let mut migration = world.db.login().param("application_name", "migration").connect();
    let mut cron = named(&world, "<script>alert(1)</script>");
    cron.sql("SELECT pg_advisory_lock(7001), 'hunter2' /* hunter3 */");
    idler.sql("BEGIN; SELECT 'hunter4' FROM orders");
    let blocked = || world.sessions("wait_event_type = 'Lock'");
    migration.send(&[query("ALTER TABLE orders ADD note text DEFAULT 'hunter5'")]);
    eventually_eq("blocked sessions", 1, blocked);
    reader.send(&[query("SELECT * FROM orders")]);
    eventually_eq("blocked sessions", 2, blocked);
    eventually("a step of history", || world.pgpin().http_get("/").1.contains("V60.0h"));

    let (document, log) = browse(&world, "/?still");
    // Chromium logs whatever the page's own policy refuses, such as a style with the wrong hash.
    assert!(!log.contains("CONSOLE"), "{log}");
    assert!(
        !document.contains("hunter") && !document.contains(PASSWORD) && !document.contains("<script"),
        "{document}"
    );
    assert!(section(&document, "pools").contains("3 of 5 in use"), "{document}");
    let locks = section(&document, "locks");
    assert!(locks.contains(">7001<") && locks.contains("&lt;script&gt;alert(1)"), "{locks}");
    let levels: Vec<_> = section(&document, "blockers").split("<ul").skip(1).collect();
    let expected =
        [["idler", "blocks 2"], ["migration", "outside pgpin"], ["reader", "waits for relation public.orders"]];
    assert_eq!(levels.len(), expected.len(), "{levels:#?}");
    for (level, words) in levels.iter().zip(expected) {
        assert!(words.iter().all(|word| level.contains(word)), "{words:?} in {level}");
    }
}

#[test]
fn the_page_reloads_itself_and_loads_nothing_else() {
    let world = World::new(1);
    let (_, still) = world.pgpin().http_get("/?still");
    assert!(!still.contains("http-equiv") && still.contains("Not asked"), "{still}");
    assert_eq!(world.sessions("true"), 0, "the page opens no connection of its own");
    let response = request(world.pgpin(), "GET / HTTP/1.1\r\nHost: localhost");
    for text in ["content-security-policy: default-src 'none';", "cache-control: no-store", r#"http-equiv="refresh""#] {
        assert!(response.contains(text), "{text} in {response}");
    }
    assert!(["//", "src=", "url(", "@import"].iter().all(|text| !response.contains(text)), "{response}");
}
