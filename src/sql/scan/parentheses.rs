//! What depends on the parentheses that are open.

#[derive(Clone, Copy, Default)]
pub(super) struct Parentheses {
    pub depth: u32,
    /// The least depth at which a `SELECT` is open.
    pub select_depth: Option<u32>,
    /// One bit for each: an expression may follow its match, as in `DISTINCT ON (a) f(b)`.
    prefixes: u64,
}

impl Parentheses {
    #[inline]
    pub fn push(&mut self, is_prefix: bool) {
        self.depth += 1;
        self.prefixes = self.prefixes << 1 | u64::from(is_prefix);
    }

    /// Returns whether an expression may follow.
    #[inline]
    pub fn pop(&mut self) -> bool {
        let was_prefix = self.prefixes & 1 == 1;
        self.prefixes >>= 1;
        self.depth = self.depth.saturating_sub(1);
        self.select_depth = self.select_depth.filter(|&depth| depth <= self.depth);
        was_prefix
    }
}
