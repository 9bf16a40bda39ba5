//! The lexer, the analysis and redaction, in every dialect.

use pgpin::sql::catalog::Builder;
use pgpin::sql::{Catalog, Change, Dialect, Effects, analyze, first_statement_end, mentioned_settings, redact, tokens};

thread_local! {
    static CATALOG: Catalog = Builder::new(b"UTF8").finish();
}

pub fn run(data: &[u8]) {
    let Some((&choice, text)) = data.split_last() else { return };
    let encoding = ["UTF8", "LATIN1", "SJIS", "SHIFT_JIS_2004", "GBK"][usize::from(choice >> 1) % 5];
    let dialect = Dialect::new(encoding.as_bytes(), b"UTF8", choice & 1 == 0);

    let all: Vec<_> = tokens(text, dialect).collect();
    assert!(all.windows(2).all(|pair| pair[0].end() <= pair[1].start));
    for token in &all {
        assert!(!token.text.is_empty() && token.text == &text[token.span()]);
        assert!(token.name(dialect).is_none_or(|name| name.len() <= 63));
        token.string(dialect);
    }

    let hints = CATALOG.with(|catalog| analyze(text, dialect, catalog));
    let first = || all.iter().take_while(|token| !token.is_punct(b';'));
    let calls_lock =
        first().zip(first().skip(1)).any(|(name, next)| name.is("pg_advisory_lock") && next.is_punct(b'('));
    if calls_lock && all[0].is("select") && !first().any(|token| token.is("into")) {
        assert!(hints.effects.contains(Effects::LOCK | Effects::IMPURE));
    }
    let mut change = Change::default();
    change.add(&hints);
    CATALOG.with(|catalog| analyze(text, dialect, &catalog.in_doubt(&change, false)));
    assert!(first_statement_end(text, dialect) <= text.len());
    let details = hints.details.unwrap_or_default();
    assert!(
        details.commands.windows(2).all(|pair| pair[0].index < pair[1].index && pair[0].span.end < pair[1].span.start)
    );
    assert!(details.commands.iter().all(|command| !text[command.span.clone()].is_empty()));
    if let Some(call) = details.lock {
        assert!(!call.plain || (hints.lone && call.arguments.is_some()));
        assert!(call.arguments.is_none_or(|span| text[span.start - 1] == b'(' && text[span.end] == b')'));
    }

    // A long text is read another way, and has another allowance of work before it counts as too tangled.
    let [short, long] = [0, 32 << 10].map(|padding| {
        let padded = [text, b"\n--", &vec![b' '; padding]].concat();
        let hints = CATALOG.with(|catalog| analyze(&padded, dialect, catalog));
        (hints.effects - Effects::NOW_LITERAL, hints.lone)
    });
    let is_tangled = |(effects, _): (Effects, bool)| effects.contains(Effects::SET_COMPUTED | Effects::DDL);
    assert!(short == long || is_tangled(short) || is_tangled(long));

    assert!(dialect.characters(text) <= text.len() && mentioned_settings(text).all(|name| name.contains(&b'.')));

    let line = redact(text, usize::from(choice));
    assert!(line.len() <= usize::from(choice) && !line.contains(char::is_control));
}
