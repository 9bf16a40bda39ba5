//! How the page names a session.

use maud::{Markup, html};

use crate::admin::party::{Party, Standing};
use crate::admin::text;

/// What an operator ends it by.
pub fn handle(party: &Party) -> Markup {
    html! { b.handle { (party.label()) } }
}

pub fn who(party: &Party) -> Markup {
    html! {
        @if !party.application.is_empty() { b { (party.application) } " " }
        (party.user) @if let Some(host) = &party.host { "@" (host) }
        span.meta {
            @if !party.database.is_empty() { " in " (party.database) }
            @match (&party.standing, party.pid) {
                (Standing::Client(_), Some(pid)) => { " · " span.pid { "pid " (pid) } }
                (Standing::Backend, _) => " · pgpin's own",
                (Standing::Outside, _) => " · outside pgpin",
                _ => {}
            }
        }
    }
}

/// Its handle, who it is, its state and its statement.
pub fn summary(party: &Party) -> Markup {
    html! {
        (handle(party))
        span { (who(party)) }
        span.meta { "· " (party.state) @if let Some(time) = party.in_state { " for " (text::duration(time)) } }
        @if let Some(statement) = &party.statement { code { (statement) } }
    }
}

/// All that a filter can match.
pub fn fields(party: &Party) -> String {
    let Party { database, user, application, host, state, statement, .. } = party;
    let (label, pid) = (party.label(), party.pid.map(|pid| format!("pid {pid}")).unwrap_or_default());
    let (host, statement) = (host.as_deref().unwrap_or_default(), statement.as_deref().unwrap_or_default());
    [&label, &pid, database, user, application, host, state, statement].join("\n")
}
