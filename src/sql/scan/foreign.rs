//! Code in Python, Perl, JavaScript or any other language that is not understood here.
//!
//! Any word in it may be a name in SQL that it runs. It is trusted only not to set a setting, and only while it shows
//! no sign of doing so.

use crate::sql::dialect::Dialect;
use crate::sql::hints::Effects;
use crate::sql::key::{Key, Use};
use crate::sql::scan::Findings;
use crate::sql::vocabulary::QUERIES;

/// The functions through which these languages run SQL, by the start of their names.
const SQL_RUNNERS: [&str; 7] = ["execute", "prepare", "cursor", "spi_exec", "spi_query", "spi_prepare", "dbgetquery"];

impl Findings<'_> {
    pub(super) fn foreign_body(&mut self, body: &[u8], dialect: Dialect) {
        self.dynamic();
        let body = body.to_ascii_lowercase();
        let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
        let (mut gap, mut wants_query) = (&[][..], false);
        for run in body.chunk_by(|left, right| is_letter(left) == is_letter(right)) {
            if !is_letter(&run[0]) {
                gap = run.trim_ascii_end();
                continue;
            }
            let opens_statement = matches!(gap.last(), Some(b'\'' | b'"' | b'`' | b';'));
            // What it runs must be a query that starts in plain sight, or a plan made from one.
            let is_query = opens_statement && QUERIES.iter().any(|word| run == word.as_bytes());
            let is_plan = !opens_statement && run.ends_with(b"plan");
            // A letter or two before a quote, as in Python's f"...".
            let is_prefix = wants_query && !opens_statement && matches!(run, b"f" | b"r" | b"q" | b"qq");
            let runs_unseen = wants_query && !is_query && !is_plan && !is_prefix;
            if runs_unseen || run == b"set_config" || (opens_statement && run == b"set") {
                self.raise(Effects::SET_COMPUTED);
            }
            wants_query = is_prefix || SQL_RUNNERS.iter().any(|name| run.starts_with(name.as_bytes()));
            let key = if dialect.foreign_names { Key::in_any_encoding(run) } else { Key::of(run) };
            [Use::Read, Use::Call].iter().chain(Use::WRITES).for_each(|&how| self.touch(key, how));
        }
    }
}
