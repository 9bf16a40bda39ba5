//! `pgpin check`: what a valid configuration comes to.

use std::fmt::{self, Display, Formatter};

use super::{Outcome, print};
use crate::config::{Chain, Config, Endpoint, Origin, Timeout};
use crate::server::acceptor::Tls;
use crate::upstream::Upstreams;

/// Reads the certificates and keys too, as serving would. It opens no connection.
pub fn run(config: &Config) -> Outcome {
    Tls::load(&config.tls)?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let upstreams = Upstreams::new(runtime.handle().clone());
    for (name, database) in &config.databases {
        for url in database.urls() {
            upstreams.check(url).map_err(|error| format!("database {name:?}: {error}"))?;
        }
    }
    print(Summary(config))
}

struct Summary<'a>(&'a Config);

impl Display for Summary<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let config = self.0;
        let addresses: Vec<_> = config.listen.addresses.iter().map(Endpoint::to_string).collect();
        writeln!(f, "The configuration is valid.\n")?;
        writeln!(f, "Listens on {}; threads: {}; TLS: {}", addresses.join(", "), config.threads, config.tls.mode)?;
        writeln!(f, "Login: {}; listed users: {}", config.auth.method, config.auth.passwords.len())?;
        for (name, database) in &config.databases {
            let (url, pool) = (&database.url, database.pool.or(config.pool));
            let (mode, size) = (pool.mode(), pool.size());
            writeln!(f, "Database {name:?}: {url}, sslmode {}, {mode} pooling, pool size {size}", url.tls.mode)?;
        }
        writeln!(f, "\nSettings that are not defaults, and where each came from:")?;
        for Origin { key, value, place } in config.origins() {
            writeln!(f, "  {:<50}  {place}", format!("{key} = {}", value.replace('\n', " ")))?;
        }
        for chain in config.timeout_chains() {
            timeouts(f, &chain)?;
        }
        if !config.notes.is_empty() {
            writeln!(f, "\nNotes:")?;
        }
        config.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

fn timeouts(f: &mut Formatter<'_>, chain: &Chain) -> fmt::Result {
    let whose = |kind, name: Option<&str>| name.map_or(format!("any {kind}"), |name| format!("{kind} {name:?}"));
    writeln!(
        f,
        "\nTimeouts for {} in {}, smallest first:",
        whose("user", chain.user),
        whose("database", chain.database)
    )?;
    for (timeout, limit) in chain.timeouts.chain() {
        writeln!(f, "  {timeout:<20} {:>9}  {}", humantime::format_duration(limit.value).to_string(), limit.origin)?;
    }
    let unset = Timeout::ALL.into_iter().filter(|&timeout| chain.timeouts.get(timeout).is_none());
    let (inherited, off): (Vec<_>, Vec<_>) =
        unset.partition(|&timeout| timeout.is_inherited() && !chain.timeouts.is_written(timeout));
    for (state, timeouts) in [("the server's", inherited), ("off", off)] {
        if !timeouts.is_empty() {
            writeln!(f, "  {state}: {}", timeouts.into_iter().map(Timeout::name).collect::<Vec<_>>().join(", "))?;
        }
    }
    Ok(())
}
