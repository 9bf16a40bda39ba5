//! A session that holds nothing, as bytes that another version of pgpin can read.
//!
//! The bytes are a list of messages in Postgres's envelope, and a prepared statement is its own Parse. The meaning of a
//! message never changes: new state gets a new tag. A reader refuses a tag that it does not know, so it loses nothing
//! unnoticed, and the client stays where it is.

use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;

use super::analysis::Analysis;
use super::channels::Channels;
use super::own_marks::OwnMarks;
use super::path::Path;
use super::rules::{IdleKind, IdleLimits};
use super::settings::{Settings, dialect_of};
use super::statements::{KnownStatements, Shape, Sharing, Statement, Statements};
use crate::sql::{Catalog, FunctionId, Library, Memory};
use crate::wire::backend::put_values;
use crate::wire::frontend::{PARSE, Parse};
use crate::wire::{Fields, Malformed, Params, Tag, all_frames, put_frame, put_str};

/// The startup settings, the present ones, the defaults, what was reported, and two pairs of idle limits. It comes first.
const SETTINGS: Tag = Tag(b'S');
/// What had been reported when the statements that follow were parsed.
const PARSED_UNDER: Tag = Tag(b'R');
/// The last Parse is not to share copies with other clients.
const PRIVATE: Tag = Tag(b'V');
/// The last Parse was read under other settings than the session has now.
const OTHER_CONTEXT: Tag = Tag(b'X');
/// The resolved parameter types of the last Parse, the hash of its columns, and the description that is kept.
const SHAPE: Tag = Tag(b'T');
const PORTAL_COLUMNS: Tag = Tag(b'O');
/// An encoding, and the channels in it.
const CHANNELS: Tag = Tag(b'A');
const DEFINED_NAMES: Tag = Tag(b'N');
const UNSURE_NAMES: Tag = Tag(b'M');
const COMPUTES_NAMES: Tag = Tag(b'C');
const LIBRARY: Tag = Tag(b'L');
/// A function's id, and the path of its first call.
const FIRST_CALL: Tag = Tag(b'F');
/// The timeouts that the client itself has given.
const OWN_LIMITS: Tag = Tag(b'G');
const DDL_NAMES: Tag = Tag(b'D');
const UNWANTED_NAMES: Tag = Tag(b'U');
const VOLATILE_WRITES: Tag = Tag(b'W');
const READS_SEQUENCES: Tag = Tag(b'Q');

/// Each is compared with all the others.
const MAX_LIBRARIES: usize = 1024;

/// What a session has beside its settings, its statements and its marks.
#[derive(Default)]
pub(super) struct Extras {
    pub channels: Option<Channels>,
    pub ddl_names: Params,
    pub unwanted: Vec<Box<[u8]>>,
    pub has_volatile_writes: bool,
    pub reads_sequences: bool,
}

pub(super) fn write(
    settings: &Settings,
    statements: &Statements,
    marks: Option<&OwnMarks>,
    extras: &Extras,
) -> Vec<u8> {
    let mut out = Vec::new();
    put_frame(&mut out, SETTINGS, |body| {
        let layers = [settings.startup(), settings.current(), settings.defaults(), settings.reported()];
        layers.into_iter().for_each(|params| params.put(body));
        for limit in
            [settings.startup_idle(), settings.idle()].into_iter().flat_map(|it| IdleKind::ALL.map(|kind| it.get(kind)))
        {
            body.put_i32(limit.map_or(-1, |limit| limit.as_millis() as i32));
        }
    });
    let mut parsed_under = settings.reported();
    for statement in statements.get(b"").into_iter().chain(statements.named()) {
        if statement.reported != *parsed_under {
            parsed_under = &statement.reported;
            put_frame(&mut out, PARSED_UNDER, |body| parsed_under.put(body));
        }
        put_statement(&mut out, statement, settings);
    }
    if let Some(marks) = marks {
        put_names(&mut out, DEFINED_NAMES, marks.names().iter().map(|name| &**name));
        put_names(&mut out, UNSURE_NAMES, marks.unsure().iter().map(|name| &**name));
        put_flag(&mut out, COMPUTES_NAMES, marks.computes_names());
        for library in marks.libraries() {
            put_frame(&mut out, LIBRARY, |body| {
                put_str(body, &library.prefix);
                body.put_u32(library.function);
            });
        }
        for (function, path) in marks.first_calls() {
            put_frame(&mut out, FIRST_CALL, |body| {
                body.put_u64(function.0);
                path.0.put(body);
            });
        }
    }
    let Extras { channels, ddl_names, unwanted, has_volatile_writes, reads_sequences } = extras;
    put_names(&mut out, CHANNELS, channels.iter().flat_map(|it| std::iter::once(it.encoding()).chain(it.iter())));
    put_names(&mut out, DDL_NAMES, ddl_names.iter().map(|(name, _)| name));
    put_names(&mut out, UNWANTED_NAMES, unwanted.iter().map(|name| &**name));
    put_flag(&mut out, VOLATILE_WRITES, *has_volatile_writes);
    put_flag(&mut out, READS_SEQUENCES, *reads_sequences);
    put_names(&mut out, OWN_LIMITS, settings.own_limits().map(str::as_bytes));
    out
}

fn put_statement(out: &mut Vec<u8>, statement: &Statement, settings: &Settings) {
    Parse { name: &statement.name, text: statement.text(), types: statement.given_types() }.put(out);
    put_flag(out, PRIVATE, statement.sharing == Sharing::Never && !statement.name.is_empty());
    put_flag(out, OTHER_CONTEXT, statement.context != settings.context());
    if let Some(Shape { types, columns, kept }) = statement.shape.get() {
        let (columns, kept) =
            (columns.map(u64::to_be_bytes), kept.as_ref().map(|(tag, it)| [&[tag.0], &**it].concat()));
        put_frame(out, SHAPE, |body| {
            put_values(body, &[Some(types), columns.as_ref().map(|it| &it[..]), kept.as_deref()])
        });
    }
    if let Some(&columns) = statement.portal_columns.get() {
        put_frame(out, PORTAL_COLUMNS, |body| body.put_u64(columns));
    }
}

fn put_flag(out: &mut Vec<u8>, tag: Tag, is_set: bool) {
    if is_set {
        put_frame(out, tag, |_| {});
    }
}

fn put_names<'a>(out: &mut Vec<u8>, tag: Tag, names: impl Iterator<Item = &'a [u8]>) {
    let mut names = names.peekable();
    if names.peek().is_some() {
        put_frame(out, tag, |body| names.for_each(|name| put_str(body, name)));
    }
}

/// Memory grows with the length of `bytes`, and with no number in them.
pub(super) fn read(
    bytes: &[u8],
    catalog: &Catalog,
    known: &KnownStatements,
) -> Result<(Settings, Statements, Option<OwnMarks>, Extras), Malformed> {
    let mut frames = all_frames(bytes)?;
    let mut settings = read_settings(frames.next().filter(|(tag, _)| *tag == SETTINGS).ok_or(Malformed)?.1)?;
    let (mut statements, mut marks, mut extras) = (Statements::default(), None::<OwnMarks>, Extras::default());
    let (mut parsed_under, mut last) = (settings.reported().clone(), None::<Statement>);
    let (mut dialect, mut memory) = (settings.dialect(), Memory::default());
    for (tag, body) in frames {
        let mut fields = Fields(body);
        match tag {
            PARSED_UNDER => {
                parsed_under = Params::read(&mut fields)?;
                dialect = dialect_of(&parsed_under);
            }
            PARSE => {
                let parse = Parse::read(body)?;
                let analysis = Analysis::new(parse.text, parse.types, dialect, catalog);
                let mut statement = Statement::new(body, parse, analysis, &settings, true, known);
                statement.reported = parsed_under.clone();
                last.replace(statement).into_iter().for_each(|it| statements.insert(Arc::new(it)));
            }
            PRIVATE | OTHER_CONTEXT | SHAPE | PORTAL_COLUMNS => last = Some(amend(last.ok_or(Malformed)?, tag, body)?),
            CHANNELS => {
                let encoding = fields.str()?;
                extras.channels = Some(Channels::new(read_names(fields)?, encoding));
            }
            DEFINED_NAMES => read_names(fields)?.iter().for_each(|name| marks.get_or_insert_default().define(name)),
            UNSURE_NAMES => read_names(fields)?.iter().for_each(|name| marks.get_or_insert_default().doubt(name)),
            COMPUTES_NAMES => memory.defines.any = true,
            LIBRARY if memory.loads.len() < MAX_LIBRARIES => {
                memory.loads.push(Library { prefix: fields.str()?.into(), function: fields.i32()? as u32 });
            }
            FIRST_CALL => {
                let (id, path) = body.split_first_chunk().ok_or(Malformed)?;
                let path = Path(Params::read(&mut Fields(path))?);
                marks.get_or_insert_default().note_call(FunctionId(u64::from_be_bytes(*id)), &path);
            }
            OWN_LIMITS => read_names(fields)?.iter().for_each(|name| settings.note_given(name)),
            DDL_NAMES => extras.ddl_names = read_names(fields)?.into_iter().map(|name| (name, "")).collect(),
            UNWANTED_NAMES => extras.unwanted = read_names(fields)?,
            VOLATILE_WRITES => extras.has_volatile_writes = true,
            READS_SEQUENCES => extras.reads_sequences = true,
            _ => return Err(Malformed),
        }
    }
    last.into_iter().for_each(|it| statements.insert(Arc::new(it)));
    if memory.defines.any || !memory.loads.is_empty() {
        marks.get_or_insert_default().note(&memory);
    }
    Ok((settings, statements, marks, extras))
}

fn read_settings(body: &[u8]) -> Result<Settings, Malformed> {
    let fields = &mut Fields(body);
    let layers = [Params::read(fields)?, Params::read(fields)?, Params::read(fields)?, Params::read(fields)?];
    let mut limit = || Ok(u64::try_from(fields.i32()?).ok().map(Duration::from_millis));
    let idle = [IdleLimits::new(limit()?, limit()?), IdleLimits::new(limit()?, limit()?)];
    Ok(Settings::from_parts(layers, idle))
}

fn amend(mut statement: Statement, tag: Tag, body: &[u8]) -> Result<Statement, Malformed> {
    let hash = |bytes: &[u8]| bytes.try_into().map(u64::from_be_bytes).map_err(|_| Malformed);
    match tag {
        SHAPE => {
            let mut fields = Fields(body);
            let (3, Some(types), columns, kept) = (fields.u16()?, fields.value()?, fields.value()?, fields.value()?)
            else {
                return Err(Malformed);
            };
            let kept = kept.and_then(<[u8]>::split_first).map(|(&tag, body)| (Tag(tag), body.into()));
            statement.shape = Shape { types: types.into(), columns: columns.map(hash).transpose()?, kept }.into();
        }
        PORTAL_COLUMNS => statement.portal_columns = hash(body)?.into(),
        // The hash of a context differs between versions. All that matters is that it is not the session's.
        OTHER_CONTEXT => {
            statement.context = rand::random();
            return Ok(if statement.sharing == Sharing::InContext { statement.into_private() } else { statement });
        }
        _ => return Ok(statement.into_private()),
    }
    Ok(statement)
}

fn read_names(mut fields: Fields<'_>) -> Result<Vec<Box<[u8]>>, Malformed> {
    std::iter::from_fn(|| (!fields.0.is_empty()).then(|| fields.str().map(Box::from))).collect()
}

#[cfg(test)]
mod tests {
    use super::super::Session;
    use super::super::statements::hash_columns;
    use super::*;

    /// One of each message, as the first version to write them did. Never change these bytes: add to them.
    fn sample() -> Vec<u8> {
        let settings = b"a.b\x001\0\0a.b\x002\0\0jit\0off\0\0DateStyle\0ISO, DMY\0\0\
            \xff\xff\xff\xff\0\0\0\0\0\0\x03\xe8\0\0\0\0";
        let messages: [(u8, &[u8]); 18] = [
            (b'S', settings),
            (b'P', b"\0SELECT 1\0\0\0"),
            (b'O', b"12345678"),
            (b'R', b"DateStyle\0ISO, MDY\0\0"),
            (b'P', b"s\0SELECT '1/2/3'::date, $1\0\0\0"),
            (b'V', b""),
            (b'X', b""),
            (b'T', b"\0\x03\0\0\0\x06\0\x01\0\0\0\x19\0\0\0\x0887654321\0\0\0\x01n"),
            (b'N', b"a.b\0a.c\0"),
            (b'C', b""),
            (b'L', b"plpgsql\0\0\0\0\x07"),
            (b'F', b"12345678search_path\0own\0\0"),
            (b'A', b"UTF8\0jobs\0news\0"),
            (b'D', b"a.d\0"),
            (b'U', b"a.e\0"),
            (b'W', b""),
            (b'Q', b""),
            (b'G', b"lock_timeout\0"),
        ];
        let mut out = Vec::new();
        messages.into_iter().for_each(|(tag, body)| put_frame(&mut out, Tag(tag), |out| out.put_slice(body)));
        out
    }

    fn restore(bytes: &[u8]) -> Result<Session, Malformed> {
        Session::restore(bytes, &Catalog::default(), &KnownStatements::default())
    }

    #[test]
    fn what_the_first_version_wrote_is_read_and_written_again_unchanged() {
        let session = restore(&sample()).unwrap();
        assert_eq!(session.settings.current().get("a.b"), Some(&b"2"[..]));
        assert_eq!(session.settings.idle().get(IdleKind::Session), Some(Duration::from_secs(1)));
        assert_eq!(session.statements.get(b"s").unwrap().types(), b"\0\x01\0\0\0\x19");
        assert!(session.is_listening() && session.has_volatile_writes() && session.reads_sequences());
        assert_eq!(session.save().escape_ascii().to_string(), sample().escape_ascii().to_string());
    }

    #[test]
    fn the_hash_of_a_result_is_the_same_in_every_version() {
        let description = b"\0\x01id\0\0\0\0\0\0\0\0\0\0\x17\0\x04\xff\xff\xff\xff\0\0";
        assert_eq!(hash_columns(description), Ok(11191491038500831543));
    }

    #[test]
    fn unknown_state_is_refused_and_damage_never_panics() {
        assert!(restore(&[&sample()[..], b"?\0\0\0\x04"].concat()).is_err());
        assert!(restore(&sample()[..sample().len() - 1]).is_err());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = sample();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                bytes[at] = random.u8(..);
            }
            if let Ok(session) = restore(&bytes) {
                session.save();
            }
        }
    }
}
