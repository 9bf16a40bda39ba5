//! Random programs. They need not make sense: what Postgres answers to nonsense is compared too.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;

use super::program::{Action, BAD_ROW, Program, Request, STARTUPS, Sql, Step, TENANTS, Traits};
use super::vocabulary::Theme;

const STATEMENTS: [&str; 5] = ["", "", "s1", "s1", "s2"];
/// Names that are only ever given to reads.
const READ_STATEMENTS: [&str; 2] = ["r1", "r2"];
const PORTALS: [&str; 4] = ["", "", "", "p"];
const TEXT: u32 = 25;

/// With `bystanders`, further clients keep the pool busy with reads.
pub fn program(seed: u64, vocabulary: &[Theme], bystanders: bool) -> Program {
    let mut random = Rng::with_seed(seed);
    let weighted: Vec<_> = vocabulary.iter().flat_map(|theme| std::iter::repeat_n(theme, theme.weight)).collect();
    let themes: Vec<_> = (0..random.usize(1..=3)).map(|_| pick(&mut random, &weighted)).collect();
    let pool_size = pick(&mut random, &[1, 1, 2, 2, 2, 3]);
    let user = if random.usize(..8) == 0 { "postgres" } else { "app" };
    let has_tenants = themes.iter().any(|theme| theme.traits.contains(Traits::REMEMBERS));
    let startup = |random: &mut Rng| match (has_tenants, random.bool()) {
        (true, _) => pick(random, &TENANTS),
        (false, true) => 0,
        (false, false) => random.usize(..STARTUPS.len()),
    };
    let startups: Vec<_> = (0..pool_size + 1).map(|_| startup(&mut random)).collect();
    let clients = startups.iter().map(|_| Plan::default()).collect();
    let (length, extended) = (random.usize(4..24), pick(&mut random, &[0, 30, 60, 90]));

    let mut writer =
        Generator { random, vocabulary, themes, extended, bystanders, clients, client: 0, said: vec![], steps: vec![] };
    while writer.steps.len() < length {
        writer.turn();
    }
    writer.epilogue();
    Program { pool_size, has_allowance: false, user, startups, steps: writer.steps }
}

struct Generator<'a> {
    random: Rng,
    vocabulary: &'a [Theme],
    themes: Vec<&'a Theme>,
    /// The percentage of statements that use the extended protocol.
    extended: usize,
    bystanders: bool,
    clients: Vec<Plan>,
    /// Whose turn it is.
    client: usize,
    /// Statements that have been parsed so far. Saying them again is what makes clients share one.
    said: Vec<Sql>,
    steps: Vec<Step>,
}

#[derive(Default)]
struct Plan {
    /// The rest of an exchange that other clients get to interrupt.
    unsent: VecDeque<Request>,
    /// The arguments that each statement name takes, if its Parse succeeded.
    arguments: HashMap<&'static str, Vec<String>>,
}

impl<'a> Generator<'a> {
    fn turn(&mut self) {
        if self.random.bool() {
            self.client = self.random.usize(..self.clients.len());
        }
        match self.random.usize(..100) {
            0..5 => self.leave(),
            5 => self.step(Action::Cancel, Vec::new()),
            6..10 => self.burst(),
            10..16 if self.plan().unsent.is_empty() => self.reading_transaction(),
            _ => self.ask(),
        }
    }

    fn ask(&mut self) {
        if self.plan().unsent.is_empty() {
            for _ in 0..pick(&mut self.random, &[1, 1, 1, 1, 2, 3]) {
                let exchange = self.exchange();
                self.plan().unsent.extend(exchange);
            }
        }
        let all = self.plan().unsent.len();
        let count = if self.chance(20) { self.random.usize(1..=all) } else { all };
        let requests = self.plan().unsent.drain(..count).collect();
        let action = if self.chance(10) { Action::AskInTwo(self.random.usize(..1000)) } else { Action::Ask };
        self.step(action, requests);
    }

    /// Requests that end in a ReadyForQuery, if all goes well.
    fn exchange(&mut self) -> Vec<Request> {
        if self.chance(self.extended) {
            let parts = pick(&mut self.random, &[1, 1, 1, 2, 2, 4]);
            return (0..parts).flat_map(|_| self.part_of_batch()).chain([Request::Sync]).collect();
        }
        if self.chance(3) {
            return vec![self.oddity()];
        }
        let statements: Vec<_> = (0..pick(&mut self.random, &[1, 1, 1, 2, 3])).map(|_| self.statement(false)).collect();
        let copies = statements.iter().filter(|sql| sql.traits.contains(Traits::COPY_IN)).count();
        [Request::Query(statements)].into_iter().chain((0..copies).flat_map(|_| self.copy_data())).collect()
    }

    fn part_of_batch(&mut self) -> Vec<Request> {
        let (name, portal) = (pick(&mut self.random, &STATEMENTS), pick(&mut self.random, &PORTALS));
        let known = self.known_name().unwrap_or(name);
        match self.random.usize(..100) {
            0..45 => {
                let sql = self.statement(true);
                if sql.traits.contains(Traits::COPY_IN) {
                    let early_sync = self.random.bool().then_some(Request::Sync);
                    return [self.whole("", sql), early_sync.into_iter().collect(), self.copy_data()].concat();
                }
                // How Postgres describes an `EXECUTE` depends on what existed at its Parse, so none is kept for long.
                if sql.traits.contains(Traits::EXECUTES) {
                    return [self.whole("once", sql), vec![Request::CloseStatement("once")]].concat();
                }
                let reused = self.plan().arguments.contains_key(name) && !name.is_empty() && self.chance(70);
                let close = reused.then_some(Request::CloseStatement(name));
                close.into_iter().chain([self.parse(name, sql)]).chain(self.run(portal, name)).collect()
            }
            45..55 => {
                let sql = self.statement(true);
                let describe = self.random.bool().then_some(Request::DescribeStatement(name));
                let name = if sql.traits.intersects(Traits::COPY_IN | Traits::EXECUTES) { "never_run" } else { name };
                [self.parse(name, sql)].into_iter().chain(describe).collect()
            }
            55..83 => self.run(portal, known),
            83..88 => vec![Request::Execute { portal, rows: self.random.u32(..3) }],
            88..91 => vec![Request::DescribeStatement(known)],
            91..94 => vec![Request::CloseStatement(known)],
            94..96 => vec![Request::Flush],
            96 => vec![Request::ClosePortal(portal)],
            97 => vec![Request::DescribePortal(portal)],
            98 => vec![self.bind(portal, known)],
            _ => vec![Request::Query(vec![self.statement(false)])].into_iter().filter(is_not_copy).collect(),
        }
    }

    fn oddity(&mut self) -> Request {
        let call = |oid, text: &str, arguments: &[&str], traits| {
            let arguments = arguments.iter().map(|argument| argument.to_string()).collect();
            Request::Call { oid, sql: Sql { text: text.to_owned(), arguments, traits } }
        };
        match self.random.usize(..8) {
            0 => call(2882, "pg_try_advisory_lock", &["1"], Traits::KEEPS),
            1 => call(2884, "pg_advisory_unlock", &["1"], Traits::empty()),
            2 => call(2078, "set_config", &["app.a", "y", "f"], Traits::STICKS),
            3 => call(177, "int4pl", &["1", pick(&mut self.random, &["2", "two"])], Traits::empty()),
            4 => pick(&mut self.random, &[Request::CopyData("1\n"), Request::CopyDone, Request::CopyFail]),
            5 => Request::Flush,
            _ => Request::Sync,
        }
    }

    fn copy_data(&mut self) -> Vec<Request> {
        let rows = [Request::CopyData("1\n"), Request::CopyData("2\n3\n"), Request::CopyData(BAD_ROW)];
        let choices = [&rows[..], &rows[..2], &[Request::CopyData(""), Request::Flush, Request::Sync]].concat();
        let mut data: Vec<_> = (0..self.random.usize(..4)).map(|_| pick(&mut self.random, &choices)).collect();
        // Whether a Sync behind a bad row is answered depends on how far Postgres had read, so no client sends one.
        data.sort_by_key(|request| *request != Request::Sync);
        data.push(if self.chance(15) { Request::CopyFail } else { Request::CopyDone });
        data
    }

    /// What an ORM sends for a read. Something may be pipelined behind its end.
    fn reading_transaction(&mut self) {
        let plain = |text: &str| Sql { text: text.to_owned(), arguments: vec![], traits: Traits::empty() };
        let begin = pick(&mut self.random, &["BEGIN", "BEGIN READ ONLY", "BEGIN ISOLATION LEVEL REPEATABLE READ"]);
        let mut statements = vec![plain(begin)];
        if self.chance(30) {
            statements.push(self.statement(false));
        }
        statements.retain(|sql| !sql.traits.intersects(Traits::COPY_IN | Traits::EXECUTES));
        statements.push(self.say("reads", false));
        for sql in statements {
            let requests = self.batch_of(sql);
            self.step(Action::Ask, requests);
        }
        let ending = plain(pick(&mut self.random, &["COMMIT", "ROLLBACK"]));
        let mut requests = self.batch_of(ending);
        if self.random.bool() {
            requests.extend(self.exchange());
        }
        self.step(Action::Ask, requests);
    }

    /// Every client sends a read at the same moment.
    fn burst(&mut self) {
        let sql = self.say("reads", true);
        for client in 0..self.clients.len() {
            self.client = client;
            let name = pick(&mut self.random, &READ_STATEMENTS);
            let requests = match self.random.usize(..4) {
                0 => vec![Request::Query(vec![self.say("reads", false)])],
                1 => [self.whole("", sql.clone()), vec![Request::Sync]].concat(),
                _ if self.plan().arguments.contains_key(name) => [self.run("", name), vec![Request::Sync]].concat(),
                _ => [self.whole(name, sql.clone()), vec![Request::Sync]].concat(),
            };
            self.step(Action::AskAtOnce, requests);
        }
    }

    fn leave(&mut self) {
        let vanish = Action::Vanish { after: self.random.usize(..1000), reset: self.random.bool() };
        let write =
            Sql { text: "INSERT INTO public.t VALUES (9)".to_owned(), arguments: vec![], traits: Traits::empty() };
        let (action, requests) = match self.random.usize(..10) {
            0..2 => (Action::Quit, Vec::new()),
            2..4 => (vanish, Vec::new()),
            4 => (Action::Quit, self.batch_of(write)),
            5 => (vanish, self.batch_of(write)),
            _ => {
                let farewells: Vec<_> = (0..self.random.usize(1..5)).map(|_| self.say("farewells", false)).collect();
                (vanish, farewells.into_iter().flat_map(|sql| self.batch_of(sql)).collect())
            }
        };
        self.step(action, requests);
        *self.plan() = Plan::default();
    }

    /// Each client finishes what it began, shows its settings and leaves, which lets the next one in.
    fn epilogue(&mut self) {
        let mut order: Vec<_> = (0..self.clients.len()).collect();
        self.random.shuffle(&mut order);
        for client in order {
            self.client = client;
            let mut requests: Vec<_> = self.plan().unsent.drain(..).collect();
            requests.push(Request::query(pick(&mut self.random, &["COMMIT", "ROLLBACK"])));
            self.step(Action::Ask, requests);
            let audit = self.say("audit", false);
            self.step(
                Action::Ask,
                vec![Request::Query(vec![audit]), Request::query("SELECT 'backend ' || pg_backend_pid()")],
            );
            self.leave();
        }
    }

    fn batch_of(&mut self, sql: Sql) -> Vec<Request> {
        if self.random.bool() {
            vec![Request::Query(vec![sql])]
        } else {
            [self.whole("", sql), vec![Request::Sync]].concat()
        }
    }

    fn whole(&mut self, name: &'static str, sql: Sql) -> Vec<Request> {
        [vec![self.parse(name, sql)], self.run("", name)].concat()
    }

    fn parse(&mut self, name: &'static str, sql: Sql) -> Request {
        self.plan().arguments.insert(name, sql.arguments.clone());
        let types = if sql.arguments.len() == 1 && self.chance(10) { vec![TEXT] } else { Vec::new() };
        Request::Parse { name, sql, types }
    }

    fn bind(&mut self, portal: &'static str, statement: &'static str) -> Request {
        let arguments = self.plan().arguments.get(statement).cloned().unwrap_or_default();
        Request::Bind { portal, statement, arguments, binary: self.chance(15) }
    }

    fn run(&mut self, portal: &'static str, statement: &'static str) -> Vec<Request> {
        let describe = self.random.bool().then_some(Request::DescribePortal(portal));
        let execute = Request::Execute { portal, rows: pick(&mut self.random, &[0, 0, 0, 0, 1, 2]) };
        [self.bind(portal, statement)].into_iter().chain(describe).chain([execute]).collect()
    }

    fn known_name(&mut self) -> Option<&'static str> {
        let names = STATEMENTS.into_iter().chain(READ_STATEMENTS);
        let known: Vec<_> = names.filter(|name| self.plan().arguments.contains_key(name)).collect();
        self.random.choice(known).filter(|_| self.chance(95))
    }

    fn statement(&mut self, bound: bool) -> Sql {
        if bound && !self.said.is_empty() && self.chance(20) {
            return pick(&mut self.random, &self.said);
        }
        let name = match self.random.usize(..10) {
            0..2 => "reads",
            2..4 => "basics",
            _ => pick(&mut self.random, &self.themes).name,
        };
        let sql = self.say(name, bound);
        // A statement that may wait names a key of its client's own.
        self.said.extend((bound && !sql.traits.contains(Traits::WAITS)).then(|| sql.clone()));
        sql
    }

    fn say(&mut self, theme: &str, bound: bool) -> Sql {
        let theme = self.vocabulary.iter().find(|one| one.name == theme).expect("a theme of that name");
        theme.statement(&mut self.random, self.client, bound)
    }

    fn step(&mut self, action: Action, requests: Vec<Request>) {
        let bystanders = if self.bystanders { pick(&mut self.random, &[0, 0, 1, 3]) } else { 0 };
        let is_displaced = matches!(action, Action::Ask | Action::AskInTwo(_)) && self.chance(40);
        self.steps.push(Step { client: self.client, action, requests, bystanders, is_displaced });
    }

    fn plan(&mut self) -> &mut Plan {
        &mut self.clients[self.client]
    }

    fn chance(&mut self, percent: usize) -> bool {
        self.random.usize(..100) < percent
    }
}

fn is_not_copy(request: &Request) -> bool {
    request.statements().iter().all(|sql| !sql.traits.contains(Traits::COPY_IN))
}

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}
