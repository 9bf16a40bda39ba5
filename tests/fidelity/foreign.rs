//! State that interpreters, libraries and other servers keep for a backend.

use crate::oracle::{function, same_as_direct};
use crate::support::message::{extended, sync};
use crate::support::{PASSWORD, World, eventually_eq};

const COUNTERS: &str = "CREATE EXTENSION plpython3u;
    CREATE FUNCTION by_gd() RETURNS int LANGUAGE plpython3u AS $$GD['n'] = GD.get('n', 0) + 1; return GD['n']$$;
    CREATE FUNCTION by_sd() RETURNS int LANGUAGE plpython3u AS $$SD['n'] = SD.get('n', 0) + 1; return SD['n']$$;
    CREATE FUNCTION by_module() RETURNS int LANGUAGE plpython3u
        AS $$import sys; sys.n = getattr(sys, 'n', 0) + 1; return sys.n$$";

#[test]
fn the_globals_of_plpython_stay_with_their_client() {
    assert_counts_apart(COUNTERS, &["SELECT by_gd()", "SELECT by_sd()"]);
}

#[test]
fn the_globals_of_plperl_stay_with_their_client() {
    let schema = "CREATE EXTENSION plperl;
        CREATE FUNCTION by_shared() RETURNS int LANGUAGE plperl AS $$return ++$_SHARED{n}$$;
        CREATE FUNCTION by_global() RETURNS int LANGUAGE plperl AS $$my ($step) = (1); $n += $step; return $n$$;
        CREATE FUNCTION by_hash() RETURNS int LANGUAGE plperl AS $$$seen{n}{m} += 1; return $seen{n}{m}$$;
        CREATE FUNCTION by_array() RETURNS int LANGUAGE plperl AS $$push @all, 1; return scalar @all$$;
        CREATE FUNCTION by_list() RETURNS int LANGUAGE plperl AS $$($k, $m) = ($k - 1, 1); return $k$$;
        CREATE FUNCTION by_package() RETURNS int LANGUAGE plperl AS $$return $main::p--$$;
        CREATE FUNCTION by_braces() RETURNS int LANGUAGE plperl AS 'return ${_q}++';
        CREATE FUNCTION by_namesake() RETURNS int LANGUAGE plperl AS 'my $r = 1; return $r{$r}++';
        CREATE FUNCTION by_prose() RETURNS int LANGUAGE plperl AS '# my counter\n$s++';
        CREATE FUNCTION by_block() RETURNS int LANGUAGE plperl AS 'if (q() !~ /\\{/) { my $t = 0; $t =~ s/\\{.*\\}//; } return $t++';
        CREATE FUNCTION by_class() RETURNS int LANGUAGE plperl AS '{ my $v = 0; $v =~ s/[^}{]//g; } return $v++';
        CREATE FUNCTION by_pattern() RETURNS int LANGUAGE plperl AS '{ my $w = 0; $w =~ s/[{]//; } return $w++';
        CREATE FUNCTION by_default() RETURNS int LANGUAGE plperl AS '$a ||= [0]; return $a->[0]++';
        CREATE FUNCTION by_sub() RETURNS int LANGUAGE plperl AS 'my $u = 0; sub step { $u++ } return step()';
        CREATE FUNCTION matches(text) RETURNS int LANGUAGE plperl AS 'my $p = shift; return q(a1) =~ /^$p\\w/o ? 1 : 0'";
    let world = World::builder(1).superuser_schema(schema).start();
    assert_eq!(["a", "b"].map(|start| world.connect().sql(format!("SELECT matches('{start}')"))), ["1", "0"]);
    let ways = "shared global hash array list package braces namesake prose block class pattern default sub";
    let calls: Vec<_> = ways.split(' ').map(|how| format!("SELECT by_{how}()")).collect();
    assert_counts_apart(schema, &calls.iter().map(String::as_str).collect::<Vec<_>>());
}

fn assert_counts_apart(schema: &str, calls: &[&str]) {
    same_as_direct(&World::builder(2).superuser_schema(schema).start(), |scene| {
        for &call in calls {
            let (mut first, mut second) = (scene.connect(), scene.connect());
            for _ in 0..2 {
                scene.run(&mut first, &[call, call]);
                scene.run(&mut second, &[call]);
            }
        }
    });
}

#[test]
fn session_mode_closes_a_backend_that_ran_foreign_code_and_keeps_one_that_did_not() {
    let world = World::builder(1).database("pool_mode = 'session'").superuser_schema(COUNTERS).start();
    same_as_direct(&world, |scene| (0..2).for_each(|_| scene.visit(&["SELECT by_module()", "SELECT by_module()"])));
    let pid = || world.connect().sql("SELECT pg_backend_pid()");
    assert_eq!(pid(), pid());
}

#[test]
fn an_extensions_settings_exist_exactly_for_the_clients_that_loaded_it() {
    let world = World::builder(2).superuser_schema("CREATE EXTENSION pg_trgm").start();
    let show = "SHOW pg_trgm.similarity_threshold";
    let mut client = world.connect();
    client.sql("SELECT similarity('a', 'b')");
    let crowd = world.displace(&mut client);
    assert_eq!(client.ask(&[extended(show, &[]), sync()]).value(), "0.3");
    assert_eq!(client.sql(show), "0.3");
    drop(crowd);
    assert_eq!(world.connect().query(show).outcome(), "42704");
}

#[test]
fn a_setting_that_a_loaded_library_refuses_disconnects_nobody() {
    let schema = function("f()", "int", "", "RETURN 1");
    let world = World::builder(2).superuser_schema("CREATE EXTENSION pg_trgm").schema(&schema).start();
    let settings =
        ["pg_trgm.similarity_threshold = 'high'", "pg_trgm.unknown = 1", "plpgsql.print_strict_params = maybe"];
    let mut client = world.connect();
    client.sql("SET pg_trgm.word_similarity_threshold = 0.9");
    settings.iter().for_each(|setting| drop(client.sql(format!("SET {setting}"))));
    assert_eq!(world.crowd("SELECT f() + similarity('a', 'b')").answer(), "1");
    let thresholds = "SELECT show_limit() || ' ' || current_setting('pg_trgm.word_similarity_threshold')";
    for _ in 0..2 {
        assert_eq!(client.sql(thresholds), "0.3 0.9");
        assert_eq!(world.crowd(thresholds).answer(), "0.3 0.6");
    }
}

#[test]
fn a_lock_taken_through_a_foreign_table_lasts_as_long_as_its_client() {
    let world = World::builder(2).superuser_schema("CREATE EXTENSION postgres_fdw").start();
    let (port, name) = (world.db.port, &world.db.name);
    world.observe(&format!(
        "CREATE VIEW taker AS SELECT pg_try_advisory_lock(7) AS got;
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{port}', dbname '{name}');
        CREATE USER MAPPING FOR app SERVER here OPTIONS (user 'app', password '{PASSWORD}');
        CREATE FOREIGN TABLE remote (got bool) SERVER here OPTIONS (table_name 'taker');
        GRANT SELECT ON taker, remote TO app"
    ));
    std::thread::sleep(std::time::Duration::from_millis(1500));
    let mut holder = world.connect();
    assert_eq!(holder.sql("TABLE remote"), "t");
    assert_eq!(world.connect().sql("TABLE remote"), "f");
    holder.close();
    eventually_eq("locks", 0, || world.advisory_locks(true));
}

#[test]
fn rows_that_a_policy_finds_by_pid_stay_with_their_client() {
    let schema = "CREATE TABLE logins (pid int PRIMARY KEY, tenant text);
        CREATE TABLE docs AS VALUES ('one'), ('two'); ALTER TABLE docs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY own ON docs USING (column1 = (SELECT tenant FROM logins WHERE pid = pg_backend_pid()))";
    same_as_direct(&World::builder(2).schema(schema).start(), |scene| {
        let mut clients = ["one", "two"].map(|tenant| {
            let mut client = scene.connect();
            scene.run(&mut client, &[&format!("INSERT INTO logins VALUES (pg_backend_pid(), '{tenant}')")]);
            client
        });
        clients.iter_mut().for_each(|client| scene.run(client, &["TABLE docs"]));
        drop(clients);
        scene.visit(&["TABLE docs"]);
    });
}

#[test]
fn a_seed_from_a_function_that_has_just_been_defined_stays_with_its_client() {
    let world = World::builder(1).schema(&function("old()", "void", "", "NULL")).start();
    let seeded = world.db.connect().sql("SELECT setseed(0.5); SELECT random()");
    let define = |name| function(name, "void", "", "PERFORM setseed(0.5)").replace("CREATE", "CREATE OR REPLACE");
    let scripts = [
        vec![define("new()"), "SELECT new()".into()],
        vec![define("old()"), "SELECT old()".into(), "DISCARD ALL".into()],
        vec![define("brief()") + "SELECT brief(); DROP FUNCTION brief"],
    ];
    for script in scripts {
        let mut client = world.connect();
        script.iter().for_each(|sql| drop(client.sql(sql)));
        client.close();
        assert_ne!(world.connect().sql("SELECT random()"), seeded, "{script:?}");
    }
}

#[test]
fn the_globals_of_a_function_that_is_called_at_once_reach_no_other_client() {
    let world = World::builder(1).superuser_schema("CREATE EXTENSION plpython3u").start();
    let admin = || world.login().user("postgres").connect();
    let mut first = admin();
    first.sql(
        "CREATE FUNCTION keep(x text) RETURNS text LANGUAGE plpython3u AS $$\nglobal g\nif x: g = x\nreturn globals().get('g')$$",
    );
    assert_eq!(first.sql("SELECT keep('alice')"), "alice");
    first.close();
    assert_eq!(admin().sql("SELECT keep(NULL) IS NULL"), "t");
}
