//! A pool's recent use, drawn in SVG: backends as stacked areas, and below them the clients that waited.

use maud::{Markup, html};

use crate::admin::history::{STEP, STEPS, Use};
use crate::admin::text;

/// In the drawing's own units, which the browser stretches. One step is one unit wide.
const HEIGHT: f64 = 100.0;

pub fn chart(uses: &[Use], size: usize) -> Markup {
    let most = |read: fn(Use) -> u32| uses.iter().copied().map(read).max().unwrap_or(0);
    let (top, longest_queue) = (most(Use::backends).max(size as u32), most(|step| step.waiting));
    let span = text::duration(STEP * STEPS as u32);
    let view_box = format!("0 0 {STEPS} {HEIGHT}");
    html! {
        div.chart {
            span.axis { (top) }
            svg.backends viewBox=(view_box) preserveAspectRatio="none" role="img" aria-label={ "Backends over the last " (span) } {
                path.free d=(area(uses, top, Use::backends)) {}
                path.running d=(area(uses, top, |step| step.held + step.running + step.cleaning)) {}
                path.held d=(area(uses, top, |step| step.held)) {}
            }
            span.axis { @if longest_queue > 0 { (longest_queue) } }
            svg.queue viewBox=(view_box) preserveAspectRatio="none" role="img" aria-label={ "Waiting clients over the last " (span) } {
                path.waiting d=(area(uses, longest_queue, |step| step.waiting)) {}
            }
            span {}
            div.span { span { (span) " ago" } span { "now" } }
        }
    }
}

/// The outline of the steps, which end at the right edge. `top` is the value at full height.
fn area(uses: &[Use], top: u32, read: fn(Use) -> u32) -> String {
    let steps = uses.chunk_by(|a, b| read(*a) == read(*b)).map(|level| {
        let y = HEIGHT * (1.0 - f64::from(read(level[0])) / f64::from(top.max(1)));
        format!("V{y:.1}h{}", level.len())
    });
    format!("M{} {HEIGHT}{}V{HEIGHT}Z", STEPS.saturating_sub(uses.len()), steps.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_history_ends_at_the_right_edge() {
        let uses = [1, 1, 4].map(|free| Use { free, ..Use::default() });
        assert_eq!(area(&uses, 4, Use::backends), "M147 100V75.0h2V0.0h1V100Z");
    }
}
