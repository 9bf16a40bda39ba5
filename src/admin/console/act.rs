//! The commands that change something.

use tokio::sync::oneshot;
use tracing::info;

use super::command::{Action, refusal};
use super::roster::Member;
use super::wait::{Goal, Gone, Wait, is_in};
use crate::admin::{Admin, ProcessCommand, Reply, Shutdown};
use crate::config::CONSOLE_DATABASES;
use crate::server::{ClientId, Command, Scope, Shared, costs, killed};
use crate::wire::{PgError, SqlState};

/// Begins the action, and returns what is left to wait for.
pub async fn act(admin: &Admin, member: &Member, action: &Action) -> Result<Option<Wait>, PgError> {
    if !member.is_admin {
        return Err(refusal("admin access needed").hint("Users in stats_users may only run SHOW commands."));
    }
    let shared = &*admin.shared;
    let target = target(action);
    info!(user = ?member.peer.user, address = %member.peer.address, target, "{} command issued", tag(action));
    // A script that kept its connection must not believe that it has paused the service.
    if shared.is_replaced() && !matches!(action, Action::KillClient(_) | Action::ResetQueries | Action::Shutdown(_)) {
        return Err(refusal("this process has been replaced").hint("Connect again, to reach the new one."));
    }
    let goal = match action {
        Action::Set { name, value } => {
            let set =
                ask(admin, |reply| ProcessCommand::Set { name: name.clone(), value: value.clone(), reply }).await?;
            set.map_err(|reason| refusal("SET failed").detail(reason))?;
            None
        }
        Action::Reload => {
            ask(admin, ProcessCommand::Reload).await?.map_err(|reason| {
                PgError::new(SqlState::CONFIG_FILE_ERROR, "RELOAD failed, see logs for additional details")
                    .detail(reason)
                    .hint("The old configuration is still in effect.")
            })?;
            None
        }
        Action::ResetQueries => {
            costs::reset(shared).await;
            None
        }
        Action::Pause(database) => {
            pause(shared, database.as_deref())?;
            Some(Goal::Paused(database.clone()))
        }
        Action::Resume(database) => {
            resume(shared, database.as_deref())?;
            None
        }
        Action::Reconnect(database) => {
            check_database(shared, database.as_deref())?;
            shared.pools().iter().filter(|pool| is_in(pool, database)).for_each(|pool| pool.upstream().outdate());
            shared.tell(Command::Refresh);
            None
        }
        Action::WaitClose(database) => {
            check_database(shared, database.as_deref())?;
            Some(Goal::Replaced(database.clone()))
        }
        Action::Kill(database) => {
            // A pause that is stuck on a holder is just when KILL is needed, so an earlier one is no obstacle.
            check_database(shared, database.as_deref())?;
            let clients = shared.snapshot(Scope::Everything).await.clients;
            shared.kill(database.as_deref());
            Some(Goal::Killed(
                database.clone(),
                Gone::of(clients.iter().filter(|client| is_in(&client.pool, database))),
            ))
        }
        Action::KillClient(id) => kill_client(admin, ClientId(*id)).await?,
        Action::Disable(database) | Action::Enable(database) => {
            if !shared.is_disabled(database) {
                check_database(shared, Some(database))?;
            }
            shared.set_disabled(database, matches!(action, Action::Disable(_)));
            None
        }
        Action::Shutdown(mode) => {
            admin.requests.send(ProcessCommand::Shutdown(*mode)).await.map_err(|_| shutting_down())?;
            // As in PgBouncer, the connection's end tells a script that the process has gone.
            (*mode == Shutdown::Now).then_some(Goal::Exit)
        }
    };
    Ok(goal.map(Wait::new))
}

/// The action's name, as in its CommandComplete.
pub fn tag(action: &Action) -> &'static str {
    match action {
        Action::Set { .. } => "SET",
        Action::Reload => "RELOAD",
        Action::ResetQueries => "RESET",
        Action::Pause(_) => "PAUSE",
        Action::Resume(_) => "RESUME",
        Action::Reconnect(_) => "RECONNECT",
        Action::WaitClose(_) => "WAIT_CLOSE",
        Action::Kill(_) => "KILL",
        Action::KillClient(_) => "KILL_CLIENT",
        Action::Disable(_) => "DISABLE",
        Action::Enable(_) => "ENABLE",
        Action::Shutdown(_) => "SHUTDOWN",
    }
}

/// What the log says that the action was for. The value of a `SET` is left out: it may be a secret.
fn target(action: &Action) -> Option<String> {
    match action {
        Action::Pause(database)
        | Action::Resume(database)
        | Action::Reconnect(database)
        | Action::WaitClose(database)
        | Action::Kill(database) => database.clone(),
        Action::Set { name, .. } | Action::Disable(name) | Action::Enable(name) => Some(name.clone()),
        Action::KillClient(id) => Some(id.to_string()),
        Action::Shutdown(mode) => Some(format!("{mode:?}")),
        Action::ResetQueries => Some("QUERIES".into()),
        Action::Reload => None,
    }
}

async fn ask(admin: &Admin, request: impl FnOnce(Reply) -> ProcessCommand) -> Result<Result<(), String>, PgError> {
    let (reply, answer) = oneshot::channel();
    admin.requests.send(request(reply)).await.map_err(|_| shutting_down())?;
    answer.await.map_err(|_| shutting_down())
}

fn pause(shared: &Shared, database: Option<&str>) -> Result<(), PgError> {
    check_database(shared, database)?;
    if shared.is_paused(None) {
        return Err(refusal("already suspended/paused"));
    }
    shared.set_paused(database, true);
    Ok(())
}

fn resume(shared: &Shared, database: Option<&str>) -> Result<(), PgError> {
    // A pause may have been inherited from a process that knew the name.
    if !shared.is_paused(database) {
        check_database(shared, database)?;
    }
    match (database, shared.is_paused(database)) {
        (None, _) if shared.is_draining() => return Err(shutting_down()),
        (None, false) => {
            return Err(refusal("pooler is not paused/suspended").hint("To resume one database, name it."));
        }
        (Some(database), false) => return Err(refusal(format_args!("database {database} is not paused"))),
        (_, true) => shared.set_paused(database, false),
    }
    Ok(())
}

async fn kill_client(admin: &Admin, id: ClientId) -> Result<Option<Goal>, PgError> {
    if admin.roster.kill(id) {
        return Ok(None);
    }
    let clients = admin.shared.snapshot(Scope::Everything).await.clients;
    let client = clients.iter().find(|client| client.id == id).ok_or_else(|| refusal("client not found"))?;
    admin.shared.tell(Command::EndClient { client: id, error: killed() });
    Ok(Some(Goal::Gone(Gone::of([client]))))
}

fn check_database(shared: &Shared, database: Option<&str>) -> Result<(), PgError> {
    let Some(name) = database else { return Ok(()) };
    if CONSOLE_DATABASES.contains(&name) {
        return Err(refusal(format_args!("cannot do that to the admin db: {name}")));
    }
    if name == "*" {
        return Err(refusal("* is no database: name one, or none for all"));
    }
    // A database that a reload removed keeps its pools until their last holder has left.
    let is_known = shared.config().database(name).is_some();
    match is_known || shared.pools().iter().any(|pool| pool.config().database == name) {
        true => Ok(()),
        false => Err(refusal(format_args!("no such database: {name}"))),
    }
}

fn shutting_down() -> PgError {
    refusal("pooler is shutting down")
}
