//! Function bodies in every language, and stored expressions.

use pgpin::sql::catalog::{Builder, FIRST_USER_OID, Function, Language, Volatility};
use pgpin::sql::{Dialect, Effects, analyze};

pub fn run(data: &[u8]) {
    let mut builder = Builder::new(b"UTF8");
    for (oid, language) in (FIRST_USER_OID..).zip([Language::Sql, Language::Plpgsql, Language::Other]) {
        let function = Function {
            schema: 2200,
            oid,
            name: b"f",
            language,
            volatility: Volatility::Stable,
            is_backend_bound: false,
            takes_one: true,
            returns_set: false,
            is_open: true,
            config: b"",
            source: data,
            library: b"",
            trees: [data, b""],
            types: Vec::new(),
        };
        builder.function(&function);
        // This one may be a wrapper of a lock function.
        let (name, volatility) = (&[b'g' + (oid % 3) as u8], Volatility::Volatile);
        builder.function(&Function { oid: oid + 3, name, volatility, trees: [b""; 2], types: vec![16], ..function });
    }
    let catalog = builder.finish();
    let by_name = analyze(b"SELECT f()", Dialect::default(), &catalog).effects;
    assert!(!by_name.intersects(Effects::UNKNOWN | Effects::OPENS | Effects::COMMITS | Effects::COPY_IN));
    assert!((by_name | Effects::IMPURE).contains(catalog.function_by_oid(FIRST_USER_OID + 1).effects));
    for text in ["SELECT g(1)", "SELECT h(1)", "SELECT i(1)"] {
        let hints = analyze(text.as_bytes(), Dialect::default(), &catalog);
        if hints.details.is_some_and(|details| details.lock.is_some_and(|call| call.plain)) {
            assert!(hints.effects.intersects(Effects::LOCK | Effects::UNLOCK));
        }
    }
    assert!(!catalog.has_suspects_beyond(&catalog));
}
