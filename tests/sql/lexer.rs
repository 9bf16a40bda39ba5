//! The lexer against Postgres's scanner, as the pg_query crate ships it.

use std::ops::Range;

use pg_query::protobuf::Token as Theirs;
use pgpin::sql::{Dialect, TokenKind, redact, tokens};

use crate::support::Cluster;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    Name,
    String,
    Number,
    Param,
    Symbol,
}

fn ours(text: &str) -> Vec<(Class, Range<usize>)> {
    let classes = tokens(text.as_bytes(), Dialect::default()).map(|token| {
        let class = match token.kind {
            TokenKind::Word | TokenKind::Quoted | TokenKind::UnicodeQuoted => Class::Name,
            TokenKind::String(_) => Class::String,
            TokenKind::Number => Class::Number,
            TokenKind::Param => Class::Param,
            TokenKind::Operator | TokenKind::Cast | TokenKind::Punct(_) => Class::Symbol,
            TokenKind::Unterminated => panic!("{text:?} is complete, but read as unterminated"),
        };
        (class, token.span())
    });
    classes.collect()
}

/// `None` if Postgres refuses the text.
fn theirs(text: &str) -> Option<Vec<(Class, Range<usize>)>> {
    let scanned = pg_query::scan(text).ok()?.tokens;
    let classes = scanned.iter().filter_map(|token| {
        let class = match token.token() {
            Theirs::SqlComment | Theirs::CComment => return None,
            Theirs::Ident | Theirs::Uident => Class::Name,
            Theirs::Sconst | Theirs::Usconst | Theirs::Bconst | Theirs::Xconst => Class::String,
            Theirs::Iconst | Theirs::Fconst => Class::Number,
            Theirs::Param => Class::Param,
            _ if token.keyword_kind != 0 => Class::Name,
            _ => Class::Symbol,
        };
        Some((class, token.start as usize..token.end as usize))
    });
    Some(classes.collect())
}

#[track_caller]
fn assert_agrees(text: &str, theirs: &[(Class, Range<usize>)]) {
    let starts = |tokens: &[(Class, Range<usize>)]| tokens.iter().map(|(class, span)| (*class, span.start)).collect();
    let ours = ours(text);
    let (our_starts, their_starts): (Vec<_>, Vec<_>) = (starts(&ours), starts(theirs));
    assert_eq!(our_starts, their_starts, "in {text:?}");
    // The scanner reports no exact end for quoted tokens: it looks past them for a continuation.
    for ((_, ours), (_, theirs)) in
        ours.iter().zip(theirs).filter(|(ours, _)| !text[ours.1.clone()].ends_with(['\'', '"']))
    {
        assert_eq!(ours, theirs, "in {text:?}");
    }
}

#[test]
fn chosen_texts_split_as_in_postgres() {
    for text in [
        "SELECT a.b, \"x\"\"y\", 'it''s', $1::int[] FROM t WHERE a<>-1 AND b>=+2 AND c@-3;",
        "select E'a\\'b', e'\\\\', 'a\\', b'01', X'ff', n'text', U&'d\\0061t', u&\"a\\0062\" x",
        "select 'a'\n'b', 'c' -- note\n 'd', 'e' 'f', 'g' /* no */\n 'h', E'i'\r'\\'' j",
        "select $$a$b$$, $x$ $$ $y$ $x$, a$b$c, $é$'$é$, $ 1",
        "select /* a /* nested */ 'comment' */ 1 -- to the end ' \r 2 /*/ x */ 3 /**/ 4",
        "select 1.5, .5, 1., 1e3, 1.e-3, 1..2, 1_000., 1_0.0_1, a.1, 1 .e",
        "select a+-b, a*/*c*/b, a--b\n, a<=>b, a=>b, a:=b, a::b, a!=-b, a+++b, a?|b, a`b",
        "select é, _é1$, \"é\", u&x, e, b, x, u, e\"a\"",
        "select\u{b}1\u{c}+\t2",
    ] {
        assert_agrees(text, &theirs(text).unwrap_or_else(|| panic!("Postgres refuses {text:?}")));
    }
}

#[test]
fn generated_texts_split_as_in_postgres() {
    const PIECES: [&str; 48] = [
        "'", "'", "''", "\"", "\\", "\\'", "e'", "E", "b'", "x", "u&", "U&'", "n", "$", "$$", "$a$", "$1", "--", "/*",
        "*/", "/", "*", "-", "+", "<", "=", ">", "!", "@", "|", "\n", "\r", " ", " ", " ", "a", "é", "select", " 1",
        "2 ", ".", ":", ";", "(", ")", ",", "[", "%",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..150_000 {
        let text: String = (0..random.usize(1..14)).map(|_| PIECES[random.usize(..PIECES.len())]).collect();
        if let Some(theirs) = theirs(&text) {
            assert_agrees(&text, &theirs);
            accepted += 1;
        } else {
            assert!(tokens(text.as_bytes(), Dialect::default()).all(|token| !token.text.is_empty()));
        }
    }
    assert!(accepted > 30_000, "only {accepted} texts were compared");
}

#[test]
fn strings_and_names_have_the_values_that_postgres_gives_them() {
    let database = Cluster::shared().database_named("lexer", "ENCODING 'UTF8'");
    let mut client = database.connect();
    let only = |text: &'static str| {
        let all: Vec<_> = tokens(text.as_bytes(), Dialect::default()).collect();
        assert_eq!(all.len(), 1, "{text} is one token");
        all[0]
    };
    for literal in [
        "''",
        "'it''s'",
        "'a\\'",
        "'a' -- it's\n 'b''' \n 'c'",
        r"E'\b\f\n\r\t\q\'''\\\101\x41\x4g\xg\u00e9\U0001F600\ud83d\ude00'",
        "E'a\\n'\n'\\t'",
        r"U&'\0061\+000062\\\d83d\de00'",
        "U&'!0061!!\\' -- c\n UESCAPE '!'",
        "U&'\\00'\n'61'",
        "$tag$ '$$' \\n $tag$",
    ] {
        let value = only(literal).string(Dialect::default()).unwrap();
        assert_eq!(String::from_utf8_lossy(&value), client.sql(format!("SELECT {literal}")), "{literal}");
    }
    for name in [
        "MixedÉ",
        "\"Mixed \"\"É\"\"\"",
        r#"U&"\0041b""#,
        "u&\"#0041\" uescape '#'",
        "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaécut",
    ] {
        let value = only(name).name(Dialect::default()).unwrap();
        assert_eq!(String::from_utf8_lossy(&value), client.query(format!("SELECT 1 AS {name}")).columns()[0].0);
    }
}

#[test]
fn redaction_leaves_no_literal_and_no_comment() {
    let redacted = |text: &str, max_len| redact(text.as_bytes(), max_len);
    assert_eq!(
        redacted("SELECT f(42, 'secret', $x$secret$x$, $1) /* secret */\n\tFROM \"t\" -- secret", 100),
        "SELECT f(?, ?, ?, $1) FROM \"t\""
    );
    for text in [
        "SET LOCAL app.key TO ?; UPDATE t SET a = b, c = d; SET search_path = ?, ?; SET a.b TO DEFAULT",
        "ALTER ROLE r IN DATABASE d SET app.key = ?",
        "CREATE FUNCTION f() RETURNS int SET a.b = ? SET a.c TO ? LANGUAGE sql",
    ] {
        for value in ["secret", "\"secret@example.com\"", "U&\"secret\""] {
            assert_eq!(redacted(&text.replace('?', value), 200), text);
        }
    }
    assert_eq!(redacted("SELECT 0xdeadbeef, 1_000_000", 100), "SELECT ?, ?");
    assert_eq!(redacted("ALTER ROLE a PASSWORD 'cut off in the mid", 100), "ALTER ROLE a PASSWORD ?");
    // Without standard strings, the literal goes on after the backslash.
    assert_eq!(redacted(r"SELECT 'a\' secret', 1", 100), "SELECT ?...");
    assert_eq!(redacted("SELECT \"line\nbreak\u{1b}\"", 100), "SELECT \"line break \"");
    assert_eq!(redacted("SELECT ééééé", 13), "SELECT é...");
    assert_eq!(redacted("SELECT", 0), "");
}
