//! Plays a scene on direct connections and then through pgpin, and compares what its clients saw.

use std::cell::RefCell;

use crate::support::message::{extended, query, sync};
use crate::support::{Client, Login, World};

pub struct Scene {
    login: Login,
    is_extended: bool,
    seen: RefCell<Vec<(String, String)>>,
}

impl Scene {
    pub fn connect(&self) -> Client {
        self.login.connect()
    }

    pub fn connect_with(&self, name: &str, value: &str) -> Client {
        self.login.clone().param(name, value).connect()
    }

    /// Runs each statement in a request of its own, and records its value or its SQLSTATE.
    pub fn run(&self, client: &mut Client, statements: &[&str]) {
        for sql in statements {
            let is_script = sql.contains("; ") && !sql.starts_with("DO");
            let request =
                if self.is_extended && !is_script { vec![extended(sql, &[]), sync()] } else { vec![query(sql)] };
            self.send(client, sql, &request);
        }
    }

    pub fn send(&self, client: &mut Client, label: &str, messages: &[Vec<u8>]) {
        let reply = client.ask(messages);
        let rows: Vec<Vec<_>> = reply
            .tagged(b'D')
            .map(|row| {
                row.values().iter().map(|value| value.map(<[u8]>::escape_ascii).map(|it| it.to_string())).collect()
            })
            .collect();
        let error = reply.error().map(|error| error.code().to_owned());
        self.seen.borrow_mut().push((label.to_owned(), format!("{rows:?} {error:?} {}", reply.status())));
    }

    /// Runs them as a new client, which then leaves.
    pub fn visit(&self, statements: &[&str]) {
        let mut client = self.connect();
        self.run(&mut client, statements);
        client.close();
    }
}

/// The scene is played with simple Queries and with the extended protocol, so it must leave the database as it was.
#[track_caller]
pub fn same_as_direct(world: &World, play: impl Fn(&Scene)) {
    for is_extended in [false, true] {
        let [direct, proxied] = [world.db.login(), world.login()].map(|login| {
            let scene = Scene { login, is_extended, seen: RefCell::default() };
            play(&scene);
            scene.seen.into_inner()
        });
        assert!(!direct.is_empty());
        for (step, (proxied, direct)) in proxied.iter().zip(&direct).enumerate() {
            assert_eq!(proxied, direct, "step {step}, extended: {is_extended}");
        }
    }
}

pub fn function(name: &str, returns: &str, declarations: &str, body: &str) -> String {
    format!(
        "CREATE FUNCTION public.{name} RETURNS {returns} LANGUAGE plpgsql AS $$DECLARE {declarations} BEGIN {body}; END$$;"
    )
}
