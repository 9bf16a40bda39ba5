//! The status page, in a real browser, during staged incidents.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use serde_json::json;

use crate::browser::{Browser, DESKTOP, PHONE};
use crate::http::request;
use crate::support::message::query;
use crate::support::{Client, Cluster, Link, PASSWORD, Pgpin, World, eventually, eventually_eq};
use crate::{named, row, show};

/// The texts whose contrast with what is behind them is below WCAG's AA level.
const FAINT_TEXTS: &str = "(() => {
    const canvas = new OffscreenCanvas(1, 1).getContext('2d', { willReadFrequently: true });
    const luminance = (colors) => {
        for (const color of colors) { canvas.fillStyle = color; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(byte => byte / 255)
            .map(it => it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (it) => it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : ['white'];
    return [...document.querySelectorAll('body *')]
        .filter(it => it.checkVisibility() && [...it.childNodes].some(node => node.nodeType === 3 && node.data.trim()))
        .filter(it => {
            const [back, front] = [luminance(behind(it)), luminance([getComputedStyle(it).color])];
            return Math.max(back, front) / Math.min(back, front) < 4.5;
        }).map(it => it.innerText);
})()";

/// The elements that stick out of the window or of their card, the table that scrolls aside.
const OVERFLOWS: &str = "[...document.querySelectorAll('body *:not(table, table *)')].filter(it => {
    const card = it.parentElement.closest('.card')?.getBoundingClientRect().right;
    return it.getBoundingClientRect().right > Math.min(card ?? Infinity, document.documentElement.clientWidth) + 1;
}).map(it => it.outerHTML.slice(0, 80))";

#[track_caller]
fn assert_contains(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in: {text}");
}

/// Loads the page until this part of it has these words.
#[track_caller]
pub fn expect(browser: &mut Browser, pgpin: &Pgpin, selector: &str, words: &[&str]) {
    eventually_eq(selector, "", || {
        browser.open(pgpin, "/?still");
        let text = browser.text(selector);
        if words.iter().all(|word| text.contains(word)) { String::new() } else { format!("not {words:?}: {text}") }
    });
}

#[track_caller]
pub fn assert_legible(browser: &mut Browser) {
    for (size, scheme) in [(PHONE, "dark"), (PHONE, "light"), (DESKTOP, "dark"), (DESKTOP, "light")] {
        browser.emulate(size, scheme);
        assert_eq!(browser.eval(FAINT_TEXTS), json!([]), "{scheme}");
        assert_eq!(browser.eval(OVERFLOWS), json!([]), "{size:?}");
    }
}

fn is_red(browser: &mut Browser, selector: &str) -> bool {
    let color = format!(r"getComputedStyle(document.querySelector('{selector}')).color.match(/\d+/g).map(Number)");
    browser.eval(&format!("(([r, g, b]) => r > 2 * g && r > 2 * b)({color})")) == true
}

fn sending(mut client: Client, sql: &str) -> Client {
    client.send(&[query(sql)]);
    client
}

fn database_at(name: &str, port: u16, database: &str) -> String {
    format!("[databases.{name}]\nurl = 'postgres://127.0.0.1:{port}/{database}'")
}

#[test]
fn it_shows_pools_locks_and_the_tree_of_blockers() {
    let mut browser = Browser::start();
    let long = "o".repeat(60);
    let world = World::builder(5).schema(&format!("CREATE TABLE {long} ()")).timeout("idle_blocker", "off").start();
    let (mut idler, reader) = (named(&world, "idler"), named(&world, &"reader".repeat(10)));
    let migration = world.db.login().param("application_name", "migration").connect();
    let mut cron = named(&world, "<script>alert(1)</script>");
    cron.sql("SELECT pg_advisory_lock(7001), 'hunter2' /* hunter3 */");
    idler.sql(format!("BEGIN; SELECT 'hunter4' FROM {long}"));
    let blocked = || world.sessions("wait_event_type = 'Lock'");
    let _migration = sending(migration, &format!("ALTER TABLE {long} ADD note text DEFAULT 'hunter5'"));
    eventually_eq("blocked sessions", 1, blocked);
    let _reader = sending(reader, &format!("SELECT * FROM {long}"));
    eventually_eq("blocked sessions", 2, blocked);
    eventually("a step of history", || world.pgpin().http_get("/").1.contains("V60.0h"));

    expect(&mut browser, world.pgpin(), "#locks", &["7001", "<script>alert(1)"]);
    let document = browser.eval("document.documentElement.outerHTML").to_string();
    assert!(
        !document.contains("hunter") && !document.contains(PASSWORD) && !document.contains("<script"),
        "{document}"
    );
    assert_contains(&browser.text("#pools"), &["3 of 5 in use"]);
    let levels =
        [1, 2, 3].map(|depth| browser.text(&format!("#blocker-list {} > .session", "> ul > li ".repeat(depth))));
    assert_contains(&levels[0], &["idler", "blocks 2"]);
    assert_contains(&levels[1], &["migration", "outside pgpin"]);
    assert_contains(&levels[2], &["reader", &format!("waits for relation public.{long}")]);
    let targets =
        browser.eval("[...document.querySelectorAll('#totals a')].map(it => document.querySelector(it.hash).id)");
    assert_eq!(targets, json!(["pools", "pools", "pools", "locks", "pools", "blockers"]));
    assert_legible(&mut browser);
}

#[test]
fn the_costliest_statements_come_first_with_their_application() {
    let mut browser = Browser::start();
    let (world, column) = (World::new(3), "c".repeat(60));
    let (mut web, mut report) = (named(&world, "web"), named(&world, &"<b>report".repeat(7)));
    web.sql("SELECT pg_advisory_lock(1)");
    assert_eq!(web.query("SELECT 'hunter2'::int").outcome(), "22P02");
    (0..6).for_each(|n| drop(web.sql(format!("SELECT 1 AS cheap_{n}"))));
    // However slow the machine, the report has then taken the most time.
    let spent = world.counter("query_micros") as f64 / 1e6;
    report.sql(format!("SELECT pg_sleep({spent} + 0.2), {} 'hunter3' AS last", format!("1 AS {column}, ").repeat(8)));

    expect(&mut browser, world.pgpin(), "#statements", &["1 to 5 of 9"]);
    let pool = format!("<b>report in {} / app", world.db.name);
    assert_contains(
        &browser.texts(".costs li")[0],
        &["SELECT pg_sleep(? + ?)", "…", "? AS last", &pool, "1 call", "p99"],
    );
    assert_legible(&mut browser);
    for (filter, words) in [("advisory", "pins: advisory_lock"), ("::int", "1 error")] {
        browser.open(world.pgpin(), &format!("/?still&q={filter}"));
        assert!(matches!(&browser.texts(".costs li")[..], [only] if only.contains(words) && !only.contains("hunter")));
        assert_legible(&mut browser);
    }
}

#[test]
fn it_loads_nothing_else_and_opens_no_connection() {
    let world = World::new(1);
    let (_, still) = world.pgpin().http_get("/?still");
    assert!(!still.contains("http-equiv") && !still.contains("<script") && still.contains("Not asked"), "{still}");
    assert_eq!(world.sessions("true"), 0);
    let response = request(world.pgpin(), "GET / HTTP/1.1\r\nHost: localhost");
    let without_script = r#"<noscript><meta http-equiv="refresh""#;
    assert_contains(
        &response,
        &["content-security-policy: default-src 'none';", "cache-control: no-store", without_script],
    );
    assert!(["//", "src=", "url(", "@import"].iter().all(|text| !response.contains(text)), "{response}");
}

#[test]
fn a_server_that_is_down_or_refuses_pgpin_is_named_in_red() {
    let mut cluster = Cluster::start();
    let world = World::builder(2).timeout("queue", "1s").start_on(&cluster);
    let (pgpin, server) = (world.pgpin(), format!("127.0.0.1:{}", cluster.port));
    let (mut browser, mut client) = (Browser::start(), world.connect());
    client.sql("SELECT 1");
    expect(&mut browser, pgpin, "#state .badge", &["serving"]);

    cluster.stop();
    eventually("an error", || client.try_query("SELECT 1").map_or(true, |reply| reply.error().is_some()));
    expect(&mut browser, pgpin, "#alerts", &[&format!("Cannot log in to {server}"), "refused"]);
    assert_eq!(browser.text("#state .badge"), "failing");
    assert!(is_red(&mut browser, "#alerts p") && is_red(&mut browser, "#state .badge"));
    assert_legible(&mut browser);

    cluster.restart();
    cluster.admin().sql("ALTER ROLE other PASSWORD 'changed'");
    eventually("an answer", || world.connect().query("SELECT 1").error().is_none());
    expect(&mut browser, pgpin, "#state .badge", &["serving"]);
    world.login().user("other").refusal();
    expect(&mut browser, pgpin, "#alerts", &[&server, "password authentication failed for user \"other\""]);
    assert_contains(&browser.texts("#pools h3")[0], &["other", "cannot log in"]);
}

#[test]
fn a_full_pool_shows_who_holds_each_backend_and_which_cap_is_reached() {
    let mut browser = Browser::start();
    for (size, cap, name) in [(3, "", "pool_size = 3"), (9, "max_backends = 3", "the database's max_backends = 3")] {
        let world = World::builder(size).database(cap).start();
        let mut idler = named(&world, "idler");
        idler.sql("BEGIN; SELECT 'hunter2' AS forgotten");
        let _slow = [1, 2].map(|count| {
            let client = sending(named(&world, "report"), "SELECT pg_sleep(600)");
            eventually_eq("slow queries", count, || world.sessions("wait_event = 'PgSleep'"));
            client
        });
        let _waiter = sending(named(&world, "web"), "BEGIN; SELECT 1");
        expect(&mut browser, world.pgpin(), "#pools", &[&format!("No backend: {name} is reached"), "waiting"]);
        // Under a cap that is reached, there is no connection left to read the locks with.
        expect(&mut browser, world.pgpin(), "#state .badge", &[if cap.is_empty() { "queueing" } else { "failing" }]);
        let holders = browser.texts(".holders li");
        let id = &row(&mut world.pgpin().console(), "PINS", "application_name", "idler")["client_id"];
        assert_contains(&holders[0], &[&format!("client {id} idler"), "idle in transaction for", "? AS forgotten"]);
        assert_eq!(holders.iter().filter(|it| it.contains("report") && it.contains("pg_sleep(?)")).count(), 2);
        assert_legible(&mut browser);
    }
}

#[test]
fn many_pools_and_locks_are_paged_and_filtered_with_trouble_first() {
    let mut browser = Browser::start();
    let cluster = Cluster::start();
    let db = cluster.database();
    let aliases: Vec<_> = (0..60).map(|n| database_at(&format!("tenant_{n:02}"), db.port, &db.name)).collect();
    let pgpin = Pgpin::toml(
        &World::builder(1).tables(&format!("{}\npool_size = 1", aliases.join("\n"))).config(&db.name, db.port),
    );
    let _clients: Vec<_> = (0..59).map(|n| pgpin.connect(&format!("tenant_{n:02}"))).collect();
    let mut hog = pgpin.connect("tenant_59");
    hog.sql("BEGIN; SELECT 1");
    let _queued = sending(pgpin.connect("tenant_59"), "BEGIN; SELECT 1");
    let mut holder = db.connect();
    holder.sql("SELECT count(pg_advisory_lock(key)) FROM generate_series(1001, 1500) AS key");
    let _waiters: Vec<_> = (0..60).map(|_| sending(db.connect(), "SELECT pg_advisory_lock(1499)")).collect();

    expect(&mut browser, &pgpin, "main", &["57 more", "1 to 50 of 504", "1 to 24 of 60", "1 waiting"]);
    assert_contains(&browser.texts("#pools h3")[0], &["tenant_59"]);
    assert_eq!(browser.texts("#locks .key")[3..7], ["1499", "1499", "1001", "1002"]);
    assert_legible(&mut browser);
    browser.navigate("document.querySelector('#pools [rel=next]').click()");
    browser.navigate("document.querySelector('#locks [rel=next]').click()");
    assert_eq!(browser.texts(".pages .meta"), ["25 to 48 of 60", "51 to 100 of 504"]);

    let mut search = |text: &str, selector| {
        browser.navigate(&format!("document.forms[0].q.value = {}; document.forms[0].requestSubmit()", json!(text)));
        assert_eq!(browser.eval("document.forms[0].q.value"), text);
        browser.texts(selector)
    };
    assert_eq!(search("TENANT_42", "#pools h3"), ["tenant_42 / app"]);
    assert!(search("\"><b>&", "#pools h3").is_empty());
    browser.open(&pgpin, "/?still");
    browser.navigate("document.querySelector('#locks td a').click()");
    assert_eq!(browser.text("#locks .pages .meta"), "1 to 50 of 61");
}

#[test]
fn a_busy_lock_is_never_put_down_to_a_session_outside_pgpin() {
    let (world, is_done) = (World::new(8), AtomicBool::new(false));
    let pages: Vec<_> = thread::scope(|scope| {
        for mut client in [(); 8].map(|()| world.connect()) {
            let is_done = &is_done;
            scope.spawn(move || {
                while !is_done.load(SeqCst) {
                    client.sql("SELECT pg_advisory_xact_lock(1), pg_sleep(0.002)");
                }
            });
        }
        let pages = (0..60).map(|_| world.pgpin().http_get("/?still").1).collect();
        is_done.store(true, SeqCst);
        pages
    });
    assert!(pages.iter().any(|page| page.contains("advisory lock (1)")));
    assert_eq!(pages.iter().find(|page| page.contains("outside pgpin") || page.contains("pgpin's own")), None);
}

#[test]
fn waiters_on_a_computed_key_show_under_their_holder_with_the_key() {
    const LOCK: &str = "SELECT pg_advisory_lock(hashtext('x'))";
    let mut browser = Browser::start();
    let world = World::builder(5).top("threads = 2").start();
    let mut holder = named(&world, "leader");
    holder.sql(LOCK);
    // While the catalog is in doubt, as on a slow machine, pgpin cannot tell that two calls have one key.
    let line_up = |_| {
        eventually_eq("waiters in Postgres", 0, || world.advisory_locks(false));
        let standbys = [(); 6].map(|()| sending(named(&world, "standby"), LOCK));
        let queued = || world.pgpin().metric("pgpin_waiting_clients", "") as usize;
        eventually("six waiters", || world.advisory_locks(false) >= 2 && world.advisory_locks(false) + queued() == 6);
        let rows = show(&mut world.pgpin().console(), "LOCKS");
        let is_in_line = rows.iter().any(|row| row["pid"] == "NULL") && rows.iter().all(|row| row["key"] != "NULL");
        if is_in_line {
            return Some(standbys);
        }
        standbys.into_iter().for_each(Client::crash);
        None
    };
    let _standbys = (0..20).find_map(line_up).expect("waiters in pgpin whose key is known");
    let key = world.observe("SELECT hashtext('x')");
    expect(&mut browser, world.pgpin(), "#blocker-list > ul > li > .session", &["blocks 6", "leader"]);
    assert_eq!(browser.texts("#blockers .waits"), vec![format!("waits for advisory lock ({key})"); 6]);
    assert!(browser.texts("#locks .key").iter().all(|shown| *shown == key));
    assert_legible(&mut browser);
}

#[test]
fn a_frozen_server_is_unknown_and_is_asked_once() {
    let frozen = Cluster::start();
    let link = Link::to(frozen.port);
    let world =
        World::builder(1).timeout("lease", "10min").tables(&database_at("frozen", link.port, "postgres")).start();
    let (pgpin, mut browser) = (world.pgpin(), Browser::start());
    let [mut healthy, mut cut_off] = [world.connect(), pgpin.connect("frozen")];
    healthy.sql("SELECT 1");
    cut_off.sql("SELECT pg_advisory_lock(7)");
    expect(&mut browser, pgpin, "#totals", &["advisory locks held 1"]);

    link.set_stalled(true);
    let unknown = format!("Unknown on 127.0.0.1:{}.", link.port);
    expect(&mut browser, pgpin, "main", &[&unknown, "advisory locks held unknown", "no answer"]);
    assert!(!browser.text("main").contains("None is held"));
    assert_legible(&mut browser);
    healthy.sql("SELECT pg_advisory_lock(8)");
    expect(&mut browser, pgpin, "main", &[&unknown, "advisory locks held 1 or more"]);
    // Later loads do not ask again and wait anew: they report the scan that is still open.
    let age = || pgpin.http_get("/?still").1.split_once("no answer in ").map(|(_, rest)| rest[..3].to_owned());
    let first = age();
    eventually("the same scan, grown older", || age().is_some_and(|age| Some(age) != first));
    link.set_stalled(false);
    expect(&mut browser, pgpin, "#totals", &["advisory locks held 2"]);
}

#[test]
fn a_table_of_another_database_and_a_prepared_transaction_are_named() {
    let mut browser = Browser::start();
    let other = Cluster::shared().database();
    let world = World::builder(2).tables(&database_at("second", other.port, &other.name)).start();
    let mut outsider = other.connect();
    outsider.sql("CREATE TABLE invoices ()");
    let gids = ["SHARE", "ACCESS SHARE"].map(|mode| {
        let gid = format!("{mode} in {}", other.name);
        outsider.sql(format!("BEGIN; LOCK invoices IN {mode} MODE; PREPARE TRANSACTION '{gid}'"));
        gid
    });
    let _first = world.login().user("postgres").connect().sql("SELECT 1");
    let awaited = format!("waits for relation public.invoices in {}", other.name);
    let blocker = format!("blocks 1 gid '{}' app", gids[0]);

    // With no pool in that database, and then with one.
    let _direct = sending(other.connect(), "INSERT INTO invoices DEFAULT VALUES");
    expect(&mut browser, world.pgpin(), "#blockers", &[&blocker, "prepared transaction for", &awaited]);
    let mut client = sending(world.pgpin().connect("second"), "INSERT INTO invoices DEFAULT VALUES");
    expect(&mut browser, world.pgpin(), "#blockers", &[&blocker.replace("blocks 1", "blocks 2"), &awaited]);
    assert!(!browser.text("#blockers").contains("ACCESS SHARE") && !browser.text("#blockers").contains("OID"));
    assert_legible(&mut browser);
    gids.iter().for_each(|gid| drop(outsider.sql(format!("ROLLBACK PREPARED '{gid}'"))));
    client.reply().ok();
}

#[test]
fn a_refresh_keeps_the_selection_and_the_scroll_position() {
    let mut browser = Browser::start();
    let mut world = World::new(3);
    let mut holder = named(&world, "cron");
    holder.sql("SELECT pg_advisory_lock(7001)");
    browser.emulate(PHONE, "light");
    expect(&mut browser, world.pgpin(), "#locks", &["7001"]);
    browser.open(world.pgpin(), "/");
    browser.eval("window.table = document.querySelector('#lock-list'); table.scrollLeft = 300");
    holder.sql("SELECT pg_advisory_lock(7002)");
    eventually("a refresh", || browser.text("#locks").contains("7002"));
    assert_eq!(browser.eval("table.scrollLeft"), 300);
    let id = "table.querySelector('.handle').getBoundingClientRect()";
    assert_eq!(browser.eval(&format!("{id}.left >= 0 && {id}.right <= innerWidth")), true, "the client id is in sight");

    browser.eval("getSelection().selectAllChildren(table.querySelector('.key'))");
    holder.sql("SELECT pg_advisory_unlock_all()");
    eventually("a refresh", || browser.text("#totals").contains("advisory locks held 0"));
    assert_eq!(browser.eval("[getSelection().toString().trim(), table.scrollLeft]"), json!(["7001", 300]));
    browser.eval("getSelection().empty()");
    eventually("a refresh", || browser.text("#locks").contains("None is held"));

    assert_eq!(browser.text("#unreachable"), "");
    world.pgpin_mut().signal(nix::sys::signal::Signal::SIGKILL);
    eventually("a warning", || browser.text("#unreachable").contains("does not answer"));
    assert_eq!(browser.text("#state .badge"), "");
}
