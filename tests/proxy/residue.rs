//! What one client's settings leave in a backend's plans and buffers does not reach the next.

use crate::load::in_parallel;
use crate::support::message::*;
use crate::support::{Client, World};

fn run_prepared(client: &mut Client) -> String {
    client.ask(&[run("s", &[]), sync()]).outcome()
}

/// `tenant` is wrongly labelled, as it often is in row-security policies.
fn tenants(body: &str) -> String {
    format!(
        "CREATE FUNCTION helper() RETURNS text STABLE LANGUAGE sql AS $$SELECT current_setting('app.tenant')$$;
        CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$BEGIN RETURN {body}; END$$;
        CREATE FUNCTION whose() RETURNS text STABLE LANGUAGE plpgsql AS $$BEGIN RETURN (SELECT tenant()); END$$"
    )
}

#[test]
fn a_setting_that_is_folded_into_a_plan_reaches_no_other_client() {
    let dynamic = "CREATE FUNCTION dynamic() RETURNS text STABLE LANGUAGE plpgsql
        AS $$DECLARE t text; BEGIN EXECUTE $q$SELECT current_setting('app.tenant')$q$ INTO t; RETURN t; END$$";
    for body in ["current_setting('app.tenant')", "helper()", "dynamic()"] {
        let world = World::builder(1).schema(&format!("{dynamic}; {}", tenants(body))).start();
        let connect = |tenant| {
            let mut client = world.login().param("app.tenant", tenant).connect();
            client.ask(&[parse("s", "SELECT tenant() || whose()"), sync()]).ok();
            (client, tenant)
        };
        let mut clients = ["a", "b"].map(connect);
        for _ in 0..2 {
            for (client, tenant) in &mut clients {
                assert_eq!(run_prepared(client), tenant.repeat(2));
            }
        }
        for set in ["SET app.tenant = @", "SET LOCAL app.tenant = @", "SELECT FROM set_config('app.tenant', '@', true)"]
        {
            for tenant in ["c", "d"] {
                let (mut client, _) = connect("a");
                client.sql(format!("BEGIN; {}", set.replace('@', tenant)));
                assert_eq!(run_prepared(&mut client), tenant.repeat(2), "{set}");
                client.sql("COMMIT");
                assert_eq!(run_prepared(&mut clients[0].0), "aa", "after {set}");
            }
        }
    }
}

#[test]
fn nor_does_it_in_a_convoy() {
    let world = World::builder(2).top("convoys = 'forced'").schema(&tenants("helper()")).start();
    in_parallel(&world, 6, |number, client| {
        client.sql("SET app.tenant = a");
        for _ in 0..100 {
            match number {
                0 => assert_eq!(client.sql("SET LOCAL app.tenant = b; SELECT whose()"), "b"),
                // A write takes the backend alone, and leaves its plans to the next convoy.
                1 => _ = client.sql("SELECT whose(), random()"),
                _ => assert_eq!(client.sql("SELECT whose()"), "a"),
            }
        }
    });
}

#[test]
fn a_literal_in_a_function_is_read_under_each_clients_settings() {
    let schema = "CREATE FUNCTION moment() RETURNS bigint LANGUAGE plpgsql
        AS $$BEGIN RETURN extract(epoch FROM '01/02/1970'::timestamptz) / 3600; END$$";
    let world = World::builder(1).schema(schema).start();
    let connect = |zone, style| world.login().param("TimeZone", zone).param("DateStyle", style).connect();
    let expect_usual = || assert_eq!(connect("UTC", "ISO, MDY").sql("SELECT moment()"), "24");
    expect_usual();
    assert_eq!(connect("Asia/Tokyo", "ISO, MDY").sql("SELECT moment()"), "15");
    assert_eq!(connect("UTC", "ISO, DMY").sql("SELECT moment()"), "744");
    expect_usual();
    for set in ["SET LOCAL TIME ZONE 'Asia/Tokyo'", "SET TIME ZONE 'Asia/Tokyo'"] {
        let mut client = connect("UTC", "ISO, MDY");
        client.sql(format!("BEGIN; {set}"));
        assert_eq!(client.sql("SELECT moment()"), "15");
        client.sql("ROLLBACK");
        expect_usual();
    }
    let mut client = connect("UTC", "ISO, MDY");
    for sql in ["SELECT pg_advisory_lock(7)", "SET TIME ZONE 'Asia/Tokyo'"] {
        client.sql(sql);
    }
    assert_eq!(client.sql("SELECT moment()"), "15");
}

#[test]
fn temp_buffers_can_be_set_after_another_clients_temporary_table() {
    let world = World::new(1);
    let fill = "CREATE TEMP TABLE x AS SELECT 1; DROP TABLE x";
    for before in ["SELECT 1", "SET work_mem = '5MB'"] {
        world.connect().sql(fill);
        let mut client = world.connect();
        for sql in [before, "SET temp_buffers = '16MB'", fill] {
            client.sql(sql);
        }
        assert_eq!(client.sql("SHOW temp_buffers"), "16MB");
    }
    let mut client = world.login().param("temp_buffers", "32MB").connect();
    client.sql(fill);
    let pid = client.sql("SELECT pg_backend_pid()");
    assert_eq!(world.connect().sql("SHOW temp_buffers"), "8MB");
    assert_eq!(client.sql("SELECT current_setting('temp_buffers') || pg_backend_pid()"), format!("32MB{pid}"));
}

#[test]
fn functions_that_only_resemble_those_cost_no_plans() {
    let schema =
        "CREATE FUNCTION a(current_user_id int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$BEGIN -- current_user
            RAISE 'sha256' USING errcode = '23514', detail = current_setting('server_version_num'); END$$;
        CREATE FUNCTION age_of(born date) RETURNS int IMMUTABLE RETURN current_date - born";
    let world = World::builder(1).schema(schema).start();
    for zone in ["UTC", "Asia/Tokyo", "UTC"] {
        let mut client = world.login().param("TimeZone", zone).connect();
        client.sql("BEGIN; SET LOCAL app.tenant = a; COMMIT");
        assert_eq!(client.sql("SELECT count(*) FROM pg_prepared_statements WHERE statement = 'DISCARD PLANS'"), "0");
    }
}
