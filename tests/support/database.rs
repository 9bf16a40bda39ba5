//! A database that belongs to one test.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::PASSWORD;
use super::client::Client;
use super::login::Login;
use super::message::query;

/// Owned by the role `app`, as is its schema `public`. Dropped on the server when it is dropped here.
pub struct Database {
    pub name: String,
    /// The server's own port.
    pub port: u16,
}

impl Database {
    pub(super) fn create(port: u16, name: Option<&str>, options: &str) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = name.map_or_else(|| format!("db{}", COUNT.fetch_add(1, Ordering::Relaxed)), str::to_owned);
        // Nobody can be connected to template0, which would make the copy fail.
        let create = format!(r#"CREATE DATABASE "{name}" OWNER app TEMPLATE template0 {options}"#);
        Login::superuser(port, "postgres").connect().sql(create);
        Self { name, port }
    }

    /// How `app` logs in directly.
    pub fn login(&self) -> Login {
        Login::new(self.port, &self.name)
    }

    /// A direct connection as `app`.
    pub fn connect(&self) -> Client {
        self.login().connect()
    }

    /// A direct connection as the superuser.
    pub fn admin(&self) -> Client {
        Login::superuser(self.port, &self.name).connect()
    }

    /// The direct URL, with `app` and its password.
    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    /// The same URL with the port of a pooler or a link.
    pub fn url_at(&self, port: u16) -> String {
        format!("postgres://app:{PASSWORD}@127.0.0.1:{port}/{}", self.name)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // This only saves disk space, so it may fail. Nobody waits for it: DROP DATABASE waits for every backend of the
        // server, and another test may keep one stuck on purpose.
        let login = Login::superuser(self.port, "postgres");
        let statement = query(format!(r#"DROP DATABASE "{}" WITH (FORCE)"#, self.name));
        thread::spawn(move || login.try_connect().and_then(|mut admin| admin.try_ask(&[statement])));
    }
}
