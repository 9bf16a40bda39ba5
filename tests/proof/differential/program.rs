//! What several clients do, in order.

use std::fmt;

use crate::support::{Login, message};

/// The startup parameters that a client may log in with.
pub const STARTUPS: [&[(&str, &str)]; 6] = [
    &[],
    &[("application_name", "job")],
    &[("options", "-c work_mem=7MB -c app.a=x -c search_path=other,public")],
    &[("TimeZone", "Africa/Cairo"), ("DateStyle", "SQL, DMY"), ("application_name", "web")],
    &[("options", "-c statement_timeout=3h -c idle_in_transaction_session_timeout=4h"), ("client_encoding", "LATIN1")],
    &[("options", "-c role=tenant -c default_transaction_isolation=repeatable\\ read")],
];

/// The places in [`STARTUPS`] of those that differ in a custom setting, the search path or the role.
pub const TENANTS: [usize; 4] = [0, 0, 2, 5];

#[derive(Clone)]
pub struct Program {
    pub pool_size: usize,
    /// A pinned backend leaves the pool, unless it has a transaction open.
    pub has_allowance: bool,
    pub user: &'static str,
    /// Each client's place in [`STARTUPS`]. A client logs in before its first step, and again after it has left.
    pub startups: Vec<usize>,
    pub steps: Vec<Step>,
}

#[derive(Clone)]
pub struct Step {
    pub client: usize,
    pub action: Action,
    pub requests: Vec<Request>,
    /// How many reads by other clients of the pool are sent just before this step.
    pub bystanders: usize,
    /// Another client has a transaction open meanwhile, most likely on the backend that this one had last.
    pub is_displaced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Sends the requests in one write, and reads the replies.
    Ask,
    /// The same in two writes, divided after this many thousandths of the bytes.
    AskInTwo(usize),
    /// The same as `Ask`, but the next such steps do not wait for the replies.
    AskAtOnce,
    /// Sends a CancelRequest while it runs nothing.
    Cancel,
    /// Sends the requests and a Terminate, and closes without reading.
    Quit,
    /// Sends fewer than all of the bytes, in thousandths, and then closes or resets the connection.
    Vanish { after: usize, reset: bool },
}

#[derive(Clone, PartialEq)]
pub enum Request {
    Query(Vec<Sql>),
    Parse {
        name: &'static str,
        sql: Sql,
        types: Vec<u32>,
    },
    Bind {
        portal: &'static str,
        statement: &'static str,
        arguments: Vec<String>,
        binary: bool,
    },
    Execute {
        portal: &'static str,
        rows: u32,
    },
    DescribeStatement(&'static str),
    DescribePortal(&'static str),
    CloseStatement(&'static str),
    ClosePortal(&'static str),
    /// A fast-path call, with the function's name and arguments in `sql`.
    Call {
        oid: u32,
        sql: Sql,
    },
    CopyData(&'static str),
    CopyDone,
    CopyFail,
    Flush,
    Sync,
}

/// The CopyData that makes a COPY fail.
pub const BAD_ROW: &str = "oops\n";

#[derive(Clone, PartialEq)]
pub struct Sql {
    pub text: String,
    pub arguments: Vec<String>,
    pub traits: Traits,
}

bitflags::bitflags! {
    /// What the oracle must know about a statement to tell whether a tiny pool can run it now.
    #[derive(Clone, Copy, Default, PartialEq)]
    pub struct Traits: u32 {
        /// Changes nothing.
        const READS = 1;
        /// May leave something that pins for as long as it lasts.
        const KEEPS = 1 << 1;
        /// May pin for good.
        const STICKS = 1 << 2;
        /// May wait for a lock, or listens.
        const WAITS = 1 << 3;
        const NEXTVAL = 1 << 4;
        /// Reads what an earlier statement's nextval left, which pgpin may refuse to do.
        const LASTVAL = 1 << 5;
        const COPY_IN = 1 << 6;
        /// Waits for other clients' transactions, and makes them wait.
        const DDL = 1 << 7;
        /// Resets a setting inside a function, which pgpin refuses if more code could run without a startup value.
        const RESETS_UNSEEN = 1 << 8;
        /// Runs a prepared statement by SQL.
        const EXECUTES = 1 << 9;
        /// Settings decide at Parse what its literals mean, and Postgres may decide again at any Bind.
        const LITERAL = 1 << 10;
        /// Postgres's `RESET ALL` skips a setting that `SET LOCAL` has put at its default, and pgpin's repair does not.
        const LOCAL_DEFAULT = 1 << 11;
        const RESETS_ALL = 1 << 12;
        /// Its last step locks out other `VACUUM`s until the transaction ends, which in an open batch it has not.
        const VACUUMS = 1 << 13;
        /// Transaction control in a Parse. If `EXECUTE` runs that, Postgres 15 can lose the connection.
        const CONTROLS = 1 << 14;
        /// Hides a table, which a direct connection's cached plan may go on reading.
        const SHADOWS = 1 << 15;
        /// Its answer depends on what `DISCARD ALL` does not undo, so its direct connections must be new.
        const REMEMBERS = 1 << 16;
        /// Runs a function whose types or plans a direct connection keeps from its first call, and pgpin need not.
        const KEEPS_FIRST_CALL = 1 << 17;
        const CHANGES_PATH_OR_ROLE = 1 << 18;
        const NOTIFIES = 1 << 19;
    }
}

impl Program {
    pub fn login(&self, client: usize, base: Login) -> Login {
        let params = STARTUPS[self.startups[client]].iter();
        params.fold(base.user(self.user), |login, (name, value)| login.param(name, value))
    }

    /// Whether the client of this step may have reset a startup setting or an idle timer by then.
    pub fn resets_startup_setting(&self, step: usize) -> bool {
        let client = self.steps[step].client;
        let own = self.steps[..=step].iter().filter(|step| step.client == client);
        let mut statements = own.flat_map(|step| &step.requests).flat_map(Request::statements);
        statements.any(|sql| {
            (self.startups[client] != 0 || sql.text.contains("idle_"))
                && ["RESET", "DEFAULT", "ZONE LOCAL"].iter().any(|word| sql.text.contains(word))
        })
    }

    /// Whether another client than that of this step has sent a notification by then.
    pub fn has_notified_by_other(&self, step: usize) -> bool {
        let mut others = self.steps[..step].iter().filter(|other| other.client != self.steps[step].client);
        others.any(|other| other.traits().contains(Traits::NOTIFIES))
    }

    pub fn traits(&self) -> Traits {
        self.steps.iter().map(Step::traits).collect()
    }
}

impl Step {
    /// Whether it is a Query of one statement.
    pub fn is_lone(&self) -> bool {
        matches!(&self.requests[..], [Request::Query(statements)] if statements.len() == 1 && !statements[0].text.contains(';'))
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.requests.iter().map(Request::bytes).collect::<Vec<_>>().concat()
    }

    pub fn traits(&self) -> Traits {
        self.requests.iter().flat_map(Request::statements).map(|sql| sql.traits).collect()
    }
}

impl Request {
    pub fn query(text: &str) -> Self {
        Self::Query(vec![Sql { text: text.to_owned(), arguments: Vec::new(), traits: Traits::empty() }])
    }

    pub fn statements(&self) -> &[Sql] {
        match self {
            Self::Query(statements) => statements,
            Self::Parse { sql, .. } | Self::Call { sql, .. } => std::slice::from_ref(sql),
            _ => &[],
        }
    }

    /// Whether it ends an implicit transaction and is answered with a ReadyForQuery.
    pub fn ends_batch(&self) -> bool {
        matches!(self, Self::Query(_) | Self::Call { .. } | Self::Sync)
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Query(statements) => message::query(joined(statements)),
            Self::Parse { name, sql, types } => message::parse_typed(name, &sql.text, types),
            Self::Bind { portal, statement, arguments, binary } => {
                let arguments: Vec<_> = arguments.iter().map(|argument| Some(argument.as_bytes())).collect();
                message::bind_formats(portal, statement, &[], &arguments, if *binary { &[1] } else { &[] })
            }
            Self::Execute { portal, rows } => message::execute(portal, *rows),
            Self::DescribeStatement(name) => message::describe_statement(name),
            Self::DescribePortal(name) => message::describe_portal(name),
            Self::CloseStatement(name) => message::close_statement(name),
            Self::ClosePortal(name) => message::close_portal(name),
            Self::Call { oid, sql } => {
                message::function_call(*oid, &sql.arguments.iter().map(String::as_str).collect::<Vec<_>>())
            }
            Self::CopyData(data) => message::copy_data(data),
            Self::CopyDone => message::copy_done(),
            Self::CopyFail => message::copy_fail("never mind"),
            Self::Flush => message::flush(),
            Self::Sync => message::sync(),
        }
    }
}

fn joined(statements: &[Sql]) -> String {
    statements.iter().map(|sql| sql.text.as_str()).collect::<Vec<_>>().join("; ")
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "    a pool of {} for {}", self.pool_size, self.user)?;
        for (client, startup) in self.startups.iter().enumerate().filter(|(_, startup)| **startup > 0) {
            writeln!(f, "    {} logs in with {:?}", name(client), STARTUPS[*startup])?;
        }
        for (index, Step { client, action, requests, bystanders, is_displaced }) in self.steps.iter().enumerate() {
            write!(f, "{:3} {}:", index + 1, name(*client))?;
            if *bystanders > 0 {
                write!(f, " (behind {bystanders} reads)")?;
            }
            if *is_displaced {
                write!(f, " (displaced)")?;
            }
            if *action != Action::Ask {
                write!(f, " {action:?}")?;
            }
            requests.iter().try_for_each(|request| write!(f, " {request}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Query(statements) => write!(f, "Query({})", brief(&joined(statements))),
            Self::Parse { name, sql, types } if types.is_empty() => write!(f, "Parse({name:?}, {})", brief(&sql.text)),
            Self::Parse { name, sql, types } => write!(f, "Parse({name:?}, {}, types {types:?})", brief(&sql.text)),
            Self::Bind { portal, statement, arguments, binary } => {
                let arguments: String = arguments.iter().map(|argument| format!(", '{}'", brief(argument))).collect();
                write!(
                    f,
                    "Bind({portal:?} to {statement:?}{arguments}{})",
                    if *binary { ", binary result" } else { "" }
                )
            }
            Self::Execute { portal, rows: 0 } => write!(f, "Execute({portal:?})"),
            Self::Execute { portal, rows } => write!(f, "Execute({portal:?}, {rows} rows)"),
            Self::DescribeStatement(name) => write!(f, "Describe(statement {name:?})"),
            Self::DescribePortal(name) => write!(f, "Describe(portal {name:?})"),
            Self::CloseStatement(name) => write!(f, "Close(statement {name:?})"),
            Self::ClosePortal(name) => write!(f, "Close(portal {name:?})"),
            Self::Call { sql, .. } => write!(f, "FunctionCall({}, {:?})", sql.text, sql.arguments),
            Self::CopyData(data) => write!(f, "CopyData({data:?})"),
            Self::CopyDone => f.write_str("CopyDone"),
            Self::CopyFail => f.write_str("CopyFail"),
            Self::Flush => f.write_str("Flush"),
            Self::Sync => f.write_str("Sync"),
        }
    }
}

fn name(client: usize) -> char {
    char::from(b'A' + client as u8)
}

/// Leaves out the middle of a long text.
fn brief(text: &str) -> String {
    let (head, tail) = (text.floor_char_boundary(200), text.floor_char_boundary(text.len().saturating_sub(80)));
    if tail <= head {
        text.to_owned()
    } else {
        format!("{}...({} bytes)...{}", &text[..head], tail - head, &text[tail..])
    }
}
