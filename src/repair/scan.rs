//! Reads a queue or a page of it, and holds the result against the broker's own count.

use std::ops::ControlFlow;

use crate::brokers::repair::{Page, Scope, Visitor};
use crate::brokers::{Fault, Node};
use crate::model::repair::{MessageSummary, QueueState};

const MOST_SCANS: usize = 3;

/// Returns whether `visit` got all that waits, or all that it wanted.
///
/// Artemis does not announce the end of a queue, and a scan now and then ends early.
pub async fn scan_all(
    node: &Node,
    queue: &QueueState,
    visit: Visitor<'_, MessageSummary>,
) -> Result<bool, Fault> {
    let can_be_checked = can_be_checked(node, queue);
    let mut progress = Progress::default();
    for _ in 0..MOST_SCANS {
        progress.is_repeating = progress.last.is_some();
        let mut visit_if_new = |letter: MessageSummary| progress.take(letter.id, || visit(letter));
        node.dead_letters.scan(&queue.name, Scope::All, &mut visit_if_new).await?;
        if !can_be_checked || progress.has_enough || progress.seen >= queue.counters.waiting() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Elsewhere reading again has side effects, or a shortfall is to be expected.
fn can_be_checked(node: &Node, queue: &QueueState) -> bool {
    node.browser.is_some() && queue.counters.consumers == 0
}

/// How many messages a page must have by the broker's count, or 0 if that cannot be told.
pub fn due_on_page(node: &Node, queue: &QueueState, page: &Page) -> usize {
    if page.filter.is_some() || !can_be_checked(node, queue) {
        return 0;
    }
    let waiting = usize::try_from(queue.counters.waiting()).unwrap_or(usize::MAX);
    waiting.saturating_sub(page.offset).min(page.limit)
}

/// Reads a page again while it has fewer than `due` messages. The last try may still be short.
pub async fn fill_page<T, Read: Future<Output = Result<Vec<T>, Fault>>>(
    due: usize,
    read: impl Fn() -> Read,
) -> Result<Vec<T>, Fault> {
    for _ in 1..MOST_SCANS {
        let found = read().await?;
        if found.len() >= due {
            return Ok(found);
        }
    }
    read().await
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

    #[tokio::test]
    async fn a_short_page_is_read_again_but_not_for_ever() {
        for (due, length, reads) in [(0, 0, 1), (1, 1, 2), (9, 2, 3)] {
            let count = std::cell::Cell::new(0);
            let read = || async { Ok(vec![(); count.replace(count.get() + 1)]) };
            let page = fill_page(due, read).await.unwrap();
            assert_eq!((page.len(), count.get()), (length, reads));
        }
    }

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
