//! Reads a whole queue, and holds the result against the broker's own count.

use std::ops::ControlFlow;

use crate::brokers::repair::{Scope, Visitor};
use crate::brokers::{Fault, Node};
use crate::model::letter::{Letter, QueueState};

const MOST_SCANS: usize = 3;

/// Returns whether `visit` got all that waits, or all that it wanted.
///
/// Artemis does not announce the end of a queue, and the scan of a paged one now and then ends early.
pub async fn scan_all(
    node: &Node,
    queue: &QueueState,
    visit: Visitor<'_, Letter>,
) -> Result<bool, Fault> {
    // Elsewhere reading again has side effects, or a shortfall is to be expected.
    let can_be_checked = node.browser.is_some() && queue.counters.consumers == 0;
    let mut progress = Progress::default();
    for _ in 0..MOST_SCANS {
        progress.is_repeating = progress.last.is_some();
        let mut visit_if_new = |letter: Letter| progress.take(letter.id, || visit(letter));
        node.dead_letters.scan(&queue.name, Scope::All, &mut visit_if_new).await?;
        if !can_be_checked || progress.has_enough || progress.seen >= queue.counters.waiting() {
            return Ok(true);
        }
    }
    Ok(false)
}

#[derive(Default)]
struct Progress {
    seen: u64,
    last: Option<i64>,
    /// A further scan has not yet passed `last`.
    is_repeating: bool,
    has_enough: bool,
}

impl Progress {
    fn take(&mut self, id: i64, visit: impl FnOnce() -> ControlFlow<()>) -> ControlFlow<()> {
        if self.is_repeating {
            self.is_repeating = self.last != Some(id);
            return ControlFlow::Continue(());
        }
        let flow = visit();
        (self.seen, self.last, self.has_enough) = (self.seen + 1, Some(id), flow.is_break());
        flow
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_further_scan_goes_on_where_the_last_one_ended() {
        let (mut progress, mut visited) = (Progress::default(), Vec::new());
        for scan in [&[5, 3][..], &[5], &[9, 5, 3, 8, 4]] {
            progress.is_repeating = progress.last.is_some();
            for id in scan {
                let _ = progress.take(*id, || {
                    visited.push(*id);
                    ControlFlow::Continue(())
                });
            }
        }
        assert_eq!((visited, progress.seen), (vec![5, 3, 8, 4], 4));
    }
}
