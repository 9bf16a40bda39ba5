//! What drivers and ORMs send for one small read and one small write, once they have warmed up. Each was recorded from
//! the version that its workload names, with default settings; only the key varies.

use crate::support::message::{bind_formats, describe_portal, execute, parse_typed, query, sync};
use crate::workloads::{Unit, Workload, account, steady};

const SELECT: &str = "SELECT id, balance FROM accounts WHERE id = $1";
const UPDATE: &str = "UPDATE accounts SET balance = $1 WHERE id = $2";
const MODEL: &str = "SELECT accounts.id, accounts.branch, accounts.balance, accounts.filler \nFROM accounts \n\
                     WHERE accounts.id = $1::INTEGER";
const INT4: u32 = 23;

pub fn all() -> Vec<Workload> {
    let workload = |name, about, unit| steady(name, about, 10_000, unit);
    let psycopg = |name, about, unit| Workload {
        setup: || vec![prepare("_pg3_0", SELECT, 1), prepare("_pg3_1", UPDATE, 2)],
        ..workload(name, about, unit)
    };
    let pgjdbc = |name, about, unit| Workload {
        setup: || {
            let statements = [("S_1", "COMMIT", 0), ("S_2", "BEGIN", 0), ("S_3", SELECT, 1), ("S_4", UPDATE, 2)];
            statements.into_iter().map(|(name, sql, count)| prepare(name, sql, count)).collect()
        },
        ..workload(name, about, unit)
    };
    let rails = |name, about, unit| Workload {
        setup: || vec![prepare("a1", r#"SELECT "accounts".* FROM "accounts" WHERE "accounts"."id" = $1 LIMIT $2"#, 0)],
        ..workload(name, about, unit)
    };
    vec![
        psycopg("psycopg_read", "psycopg 3.3 reads a row and commits", |n| {
            vec![query("BEGIN"), binary("_pg3_0", &[account(n)]), query("COMMIT")]
        }),
        psycopg("psycopg_write", "it updates a row and commits", |n| {
            vec![query("BEGIN"), binary("_pg3_1", &[5, account(n)]), query("COMMIT")]
        }),
        workload("sqlalchemy_read", "SQLAlchemy 2.1 gets an object in a session", |n| {
            vec![query("BEGIN"), get_model(n), query("ROLLBACK")]
        }),
        workload("sqlalchemy_write", "it gets an object, changes it and commits", |n| {
            let update = "UPDATE accounts SET balance=$1::INTEGER WHERE accounts.id = $2::INTEGER";
            let update = [parse_typed("", update, &[INT4; 2]), binary("", &[5, account(n)])].concat();
            vec![query("BEGIN"), get_model(n), update, query("COMMIT")]
        }),
        workload("django_read", "Django 5.2 gets an object", |n| {
            let columns = r#""accounts"."id", "accounts"."branch", "accounts"."balance", "accounts"."filler""#;
            vec![query(format!(r#"SELECT {columns} FROM "accounts" WHERE "accounts"."id" = {} LIMIT 21"#, account(n)))]
        }),
        workload("django_write", "it saves one field", |n| {
            vec![query(format!(r#"UPDATE "accounts" SET "balance" = 7 WHERE "accounts"."id" = {}"#, account(n)))]
        }),
        workload("node_read", "node-postgres 8.23 reads a row", |n| vec![unprepared(SELECT, &[account(n)])]),
        workload("node_write", "it updates a row", |n| vec![unprepared(UPDATE, &[5, account(n)])]),
        pgjdbc("pgjdbc_read", "pgjdbc 42.5, with autocommit off, reads a row and commits", |n| {
            jdbc_transaction([bind_binary("S_3", &[account(n)], &[1, 1]), execute("", 0)].concat())
        }),
        pgjdbc("pgjdbc_write", "it updates a row and commits", |n| {
            jdbc_transaction([bind_binary("S_4", &[5, account(n)], &[]), execute("", 1)].concat())
        }),
        rails("rails_read", "Active Record 6.1 finds a record", |n| vec![text("a1", &[account(n), 1])]),
        rails("rails_write", "it updates a record", |n| {
            let update = r#"UPDATE "accounts" SET "balance" = $1 WHERE "accounts"."id" = $2"#;
            vec![query("BEGIN"), unprepared(update, &[5, account(n)]), query("COMMIT")]
        }),
        workload("tpc_b", "pgbench's TPC-B transaction at scale 50", tpc_b),
    ]
}

fn tpc_b(n: usize) -> Unit {
    let (account, teller, branch, delta) = (account(n), n % 500, n % 50, n % 5000);
    let statements = [
        "BEGIN".into(),
        format!("UPDATE accounts SET balance = balance + {delta} WHERE id = {account}"),
        format!("SELECT balance FROM accounts WHERE id = {account}"),
        format!("UPDATE tellers SET balance = balance + {delta} WHERE id = {teller}"),
        format!("UPDATE branches SET balance = balance + {delta} WHERE id = {branch}"),
        format!("INSERT INTO history VALUES ({teller}, {branch}, {account}, {delta}, CURRENT_TIMESTAMP)"),
        "END".into(),
    ];
    statements.map(query).into()
}

fn get_model(n: usize) -> Vec<u8> {
    [parse_typed("", MODEL, &[INT4]), binary("", &[account(n)])].concat()
}

/// pgjdbc sends its `BEGIN` in the batch of the first statement.
fn jdbc_transaction(statement: Vec<u8>) -> Unit {
    let control = |name, rows| [bind_binary(name, &[], &[]), execute("", rows)].concat();
    vec![[control("S_2", 0), statement, sync()].concat(), [control("S_1", 1), sync()].concat()]
}

/// For a statement whose first parameters are typed as integers.
fn prepare(name: &str, sql: &str, integers: usize) -> Vec<u8> {
    [parse_typed(name, sql, &vec![INT4; integers]), sync()].concat()
}

fn unprepared(sql: &str, values: &[usize]) -> Vec<u8> {
    [parse_typed("", sql, &[]), text("", values)].concat()
}

fn text(statement: &str, values: &[usize]) -> Vec<u8> {
    run(bind(statement, 0, values.iter().map(|value| value.to_string().into()).collect(), &[0]))
}

fn binary(statement: &str, values: &[usize]) -> Vec<u8> {
    run(bind_binary(statement, values, &[0]))
}

fn bind_binary(statement: &str, values: &[usize], results: &[u16]) -> Vec<u8> {
    bind(statement, 1, values.iter().map(|&value| (value as u32).to_be_bytes().into()).collect(), results)
}

fn bind(statement: &str, format: u16, values: Vec<Vec<u8>>, results: &[u16]) -> Vec<u8> {
    let values: Vec<_> = values.iter().map(|value| Some(&value[..])).collect();
    bind_formats("", statement, &vec![format; values.len()], &values, results)
}

fn run(bind: Vec<u8>) -> Vec<u8> {
    [bind, describe_portal(""), execute("", 0), sync()].concat()
}
