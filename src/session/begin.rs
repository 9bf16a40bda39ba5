//! A `BEGIN` that pgpin has answered, and that it sends in front of the transaction's first statement.

use std::borrow::Cow;

use super::writer::{Internal, Purpose, Writer};
use crate::sql::{Begin, Hints, Isolation};
use crate::wire::frontend::Parse;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct EarlyBegin {
    options: Begin,
    /// It ran in the unnamed portal, which lasts until the transaction ends or another takes its place.
    has_portal: bool,
}

impl EarlyBegin {
    /// For a text that is one `BEGIN` which cannot fail. A standby refuses `SERIALIZABLE` and `READ WRITE`.
    pub fn of(hints: &Hints) -> Option<Self> {
        let options = hints.begin.filter(|_| hints.lone)?;
        let may_fail = options.isolation == Some(Isolation::Serializable) || options.read_only == Some(false);
        (!may_fail).then_some(Self { options, has_portal: false })
    }

    pub fn with_portal(self, has_portal: bool) -> Self {
        Self { has_portal, ..self }
    }

    pub fn tag(self) -> &'static [u8] {
        if self.options.is_start { b"START TRANSACTION" } else { b"BEGIN" }
    }

    pub fn keeps_snapshot(self) -> bool {
        self.options.keeps_snapshot()
    }

    pub fn text(self) -> Cow<'static, str> {
        let Begin { isolation, read_only, deferrable, .. } = self.options;
        let modes = [
            isolation.map(|_| " ISOLATION LEVEL "),
            isolation.map(Isolation::name),
            read_only.map(|is_on| if is_on { " READ ONLY" } else { " READ WRITE" }),
            deferrable.map(|is_on| if is_on { " DEFERRABLE" } else { " NOT DEFERRABLE" }),
        ];
        modes.into_iter().flatten().fold(Internal::Begin.text().into(), |text: Cow<'_, str>, mode| text + mode)
    }

    pub fn put(self, writer: &mut Writer<'_>, why: Purpose) {
        let statement = match self.text() {
            Cow::Borrowed(_) => writer.prepare(Internal::Begin, why),
            Cow::Owned(text) => writer.scratch(text.as_bytes(), Parse::NO_TYPES, why),
        };
        writer.run(statement, self.has_portal, why);
        writer.pipeline.note_begin();
    }
}
