//! What the reader has asked to see, as the query string says it: a filter, and a page of each list.

use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

#[derive(Clone, Default)]
pub struct Choice {
    /// The page does not refresh itself.
    pub is_still: bool,
    /// Only what has this text in one of its fields, in any case.
    pub filter: String,
    /// Only the advisory lock with exactly this key.
    pub key: String,
    /// By [`List`], from zero.
    pages: [usize; List::ALL.len()],
}

#[derive(Clone, Copy)]
pub enum List {
    Pools,
    Blockers,
    Locks,
    Statements,
    Replicas,
}

impl List {
    const ALL: [Self; 5] = [Self::Pools, Self::Blockers, Self::Locks, Self::Statements, Self::Replicas];

    /// Of its section, and of its page's number in the query string.
    pub fn name(self) -> &'static str {
        ["pools", "blockers", "locks", "statements", "replicas"][self as usize]
    }

    fn page_len(self) -> usize {
        [24, 20, 50, 5, 10][self as usize]
    }
}

impl Choice {
    /// What it does not know, it ignores.
    pub fn parse(query: &str) -> Self {
        let mut choice = Self::default();
        for (name, value) in query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, ""))) {
            let value = percent_decode_str(&value.replace('+', " ")).decode_utf8_lossy().trim().to_owned();
            match (name, List::ALL.into_iter().find(|list| list.name() == name)) {
                ("still", _) => choice.is_still = true,
                ("q", _) => choice.filter = value,
                ("key", _) => choice.key = value,
                (_, Some(list)) => choice.pages[list as usize] = value.parse::<usize>().unwrap_or(0).saturating_sub(1),
                _ => {}
            }
        }
        choice
    }

    pub fn href(&self) -> String {
        let texts = [("q", &self.filter), ("key", &self.key)].into_iter().filter(|(_, text)| !text.is_empty());
        let texts = texts.map(|(name, text)| format!("{name}={}", utf8_percent_encode(text, NON_ALPHANUMERIC)));
        let pages = List::ALL.into_iter().zip(self.pages).filter(|&(_, page)| page > 0);
        let pages = pages.map(|(list, page)| format!("{}={}", list.name(), page + 1));
        let pairs: Vec<_> = self.is_still.then(|| "still".to_owned()).into_iter().chain(texts).chain(pages).collect();
        format!("?{}", pairs.join("&"))
    }

    pub fn with_still(&self, is_still: bool) -> Self {
        Self { is_still, ..self.clone() }
    }

    pub fn unfiltered(&self) -> Self {
        Self { is_still: self.is_still, ..Self::default() }
    }

    pub fn only_key(&self, key: String) -> Self {
        Self { key, ..self.unfiltered() }
    }

    pub fn is_narrowed(&self) -> bool {
        !self.filter.is_empty() || !self.key.is_empty()
    }

    /// `fields` is called only if there is a filter.
    pub fn matches(&self, fields: impl FnOnce() -> String) -> bool {
        self.filter.is_empty() || fields().to_lowercase().contains(&self.filter.to_lowercase())
    }

    /// The chosen page of a list, or its last, and the links to the pages around it.
    pub fn page<'a, T>(&self, list: List, items: &'a [T]) -> (&'a [T], Markup) {
        let last = items.len().saturating_sub(1) / list.page_len();
        let page = self.pages[list as usize].min(last);
        let shown = items.chunks(list.page_len()).nth(page).unwrap_or_default();
        let href = |page| {
            let mut other = self.clone();
            other.pages[list as usize] = page;
            format!("{}#{}", other.href(), list.name())
        };
        let first = page * list.page_len();
        let links = html! {
            @if last > 0 {
                nav.pages aria-label={ "Pages of " (list.name()) } {
                    span.meta { (first + 1) " to " (first + shown.len()) " of " (items.len()) }
                    @if page > 0 { a rel="prev" href=(href(page - 1)) { "previous" } }
                    @if page < last { a rel="next" href=(href(page + 1)) { "next" } }
                }
            }
        };
        (shown, links)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_reads_back_as_the_same_choice() {
        let choice = Choice::parse("q=+a%26b+%C3%A9&locks=3&pools=x&still&other=1");
        assert_eq!((&*choice.filter, choice.pages, choice.is_still), ("a&b \u{e9}", [0, 0, 2, 0, 0], true));
        assert_eq!(choice.href(), "?still&q=a%26b%20%C3%A9&locks=3");
    }

    #[test]
    fn a_page_past_the_end_is_the_last() {
        let items: Vec<_> = (0..51).collect();
        assert_eq!(Choice::parse("locks=18446744073709551615").page(List::Locks, &items).0, [50]);
        assert!(Choice::default().page(List::Locks, &items[..0]).0.is_empty());
    }
}
