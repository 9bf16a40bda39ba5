//! A direct connection that outlasts restarts of the server.

use crate::support::{Client, Login};

pub struct Observer {
    login: Login,
    client: Option<Client>,
}

impl Observer {
    pub fn new(login: &Login) -> Self {
        Self { login: login.clone(), client: None }
    }

    /// None while the server is down.
    pub fn rows(&mut self, sql: &str) -> Vec<Vec<String>> {
        let Some(mut client) = self.client.take().or_else(|| self.login.try_connect().ok()) else { return Vec::new() };
        let Ok(reply) = client.try_query(sql) else { return Vec::new() };
        self.client = Some(client);
        reply.ok().rows()
    }

    /// The pid and client port of each of pgpin's connections.
    pub fn backends(&mut self) -> Vec<(i32, u16)> {
        let rows = self.rows("SELECT pid, client_port FROM pg_stat_activity WHERE usename = 'app' AND client_port > 0");
        rows.iter().map(|row| (row[0].parse().unwrap(), row[1].parse().unwrap())).collect()
    }
}
