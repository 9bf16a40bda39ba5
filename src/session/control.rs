//! A request that only runs one `BEGIN`, `COMMIT` or `ROLLBACK`, which pgpin may answer itself in either protocol.

use std::sync::Arc;

use super::client::Session;
use super::env::Env;
use super::message::{is_plain_text, ride_len};
use super::meter::count_answered;
use super::statements::Statement;
use super::tally::Outcome;
use crate::sql::Hints;
use crate::wire::frontend::{self, Bind, Parse};
use crate::wire::{HEADER_LEN, backend, frames, put_frame};

/// A longer text is not looked at.
const MAX_TEXT: usize = 256;

/// A request that has been answered, all but its ReadyForQuery.
pub(super) struct Answered<T> {
    pub control: T,
    pub len: usize,
    /// It was a batch of the extended protocol, and has left the unnamed portal open.
    pub has_portal: bool,
}

/// Answers the request at the start of `input`, if `pick` makes something of its statement and gives its command tag.
#[inline]
pub(super) fn answer<T>(
    session: &mut Session,
    input: &[u8],
    out: &mut Vec<u8>,
    env: &mut Env<'_>,
    pick: impl FnOnce(&Hints) -> Option<(T, &'static [u8])>,
) -> Option<Answered<T>> {
    let (first, body) = frames(input).next().filter(|(_, body)| body.len() <= MAX_TEXT)?;
    let (parse, (control, command)) = match first {
        frontend::QUERY => {
            let text = body.strip_suffix(&[0])?;
            let (control, command) =
                pick(session.head_hints(text, &[], env.catalog)).filter(|_| is_plain_text(text))?;
            let shape = session.take_analysis(text, &[], env.catalog).hints.shape;
            count_answered((shape, text), &Outcome::default(), &session.settings, env);
            session.statements.remove(b"");
            backend::put_command_complete(out, command);
            return Some(Answered { control, len: HEADER_LEN + body.len(), has_portal: false });
        }
        frontend::PARSE => {
            let parse = Parse::read(body).ok().filter(|parse| parse.types == Parse::NO_TYPES)?;
            let picked = pick(session.head_hints(parse.text, parse.types, env.catalog));
            (Some(parse), picked.filter(|_| is_plain_text(parse.text))?)
        }
        frontend::BIND => {
            let statement = session.statements.get(Bind::read(body).ok()?.statement)?;
            (None, pick(&statement.analysis.hints).filter(|_| statement.types() == Parse::NO_TYPES)?)
        }
        _ => return None,
    };
    let batch = &input[..ride_len(input)? as usize];
    let bind = frames(batch).find(|(tag, _)| *tag == frontend::BIND).and_then(|(_, body)| Bind::read(body).ok())?;
    // No values, and at most one format for the result. Anything else may be an error, which is for Postgres to word.
    let is_bare = matches!(bind.arguments, [0, 0, 0, 0, 0, 0] | [0, 0, 0, 0, 0, 1, 0, 0 | 1]);
    if !is_bare || parse.is_some_and(|parse| parse.name != bind.statement) {
        return None;
    }
    if let Some(parse) = parse {
        let analysis = session.take_analysis(parse.text, parse.types, env.catalog);
        let statement = Statement::new(body, parse, analysis, &session.settings, true, env.known);
        session.statements.insert(Arc::new(statement));
    }
    let mut has_portal = true;
    for (tag, _) in frames(batch) {
        match tag {
            frontend::PARSE => put_frame(out, backend::PARSE_COMPLETE, |_| {}),
            frontend::BIND => put_frame(out, backend::BIND_COMPLETE, |_| {}),
            frontend::DESCRIBE => put_frame(out, backend::NO_DATA, |_| {}),
            frontend::EXECUTE => backend::put_command_complete(out, command),
            frontend::CLOSE => {
                put_frame(out, backend::CLOSE_COMPLETE, |_| {});
                has_portal = false;
            }
            _ => {}
        }
    }
    if let Some(statement) = session.statements.get(bind.statement) {
        count_answered(statement.kind(), &Outcome::default(), &session.settings, env);
    }
    Some(Answered { control, len: batch.len(), has_portal })
}
