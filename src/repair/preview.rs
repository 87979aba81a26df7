//! Drives a [`Planner`] against a broker, without changing any queue.

use std::sync::atomic::Ordering::Relaxed;

use super::nodes::{JobNode, consumers_elsewhere};
use super::scans::ScanProgress;
use super::search::check_selector;
use super::{Outcome, RepairError};
use crate::brokers::repair::{Scan, Transfer};
use crate::model::Name;
use crate::model::body::Contents;
use crate::model::repair::{Action, Item, Plan, Planner, QueueState};

/// `sources` has the queue on each node that the job covers, and `nodes` all that are serving.
pub async fn preview(
    mut planner: Planner,
    sources: &[(JobNode, QueueState)],
    nodes: &[JobNode],
    progress: &ScanProgress,
) -> Outcome<(Plan, Vec<Item>)> {
    let Plan { action, select, .. } = planner.plan().clone();
    let (selector, needs_contents) =
        (planner.search().selector.clone(), planner.search().needs_contents());
    progress.total.store(sources.iter().map(|(_, queue)| queue.counters.depth).sum(), Relaxed);
    for (node, source) in sources {
        planner.start_node(&node.name, source);
        match &source.holding_queue {
            Some(holding_queue) if !select.goes_by_content() => {
                planner.take_from_head(holding_queue)
            }
            // The adapter refuses to scan a queue that has a holding queue, and names the remedy.
            _ => {
                let mut visit = |summary, contents: &dyn Contents| {
                    progress.advance()?;
                    planner.add(summary, contents)
                };
                let scan = Scan {
                    queue: &source.name,
                    selector: selector.as_deref(),
                    from: 0,
                    needs_contents,
                };
                let end = node.reader.scan(scan, &mut visit).await?;
                progress.check()?;
                planner.end_scan(end);
                let staying = node.mutator.check_source(source, &planner.pending()).await?;
                planner.skip_by_id(staying);
            }
        }
        for target in planner.targets() {
            check_target(&mut planner, nodes, node, source, &target).await?;
        }
        let limits = node.mutator.limits(source, action, planner.passed_over()).await?;
        for warning in limits.warnings {
            planner.warn(warning);
        }
        if !limits.can_archive {
            planner.skip_archive();
        }
    }
    if progress.read.load(Relaxed) == 0 {
        check_selector(planner.search(), sources).await?;
    }
    for warning in planner.search().finish()? {
        planner.warn_of_omission(warning);
    }
    planner.finish().map_err(RepairError::Invalid)
}

/// A replay skips what a target cannot take. A move to such a target is refused as a whole.
async fn check_target(
    planner: &mut Planner,
    nodes: &[JobNode],
    node: &JobNode,
    source: &QueueState,
    name: &Name,
) -> Outcome {
    let action = planner.plan().action;
    let state = node.reader.queue(name).await?;
    match (planner.admit_target(name, state.as_ref()), &state) {
        (Ok(()), Some(target)) => {
            let consumers_elsewhere = consumers_elsewhere(nodes, &node.name, name).await;
            let items = &planner.items_for(name);
            let transfer = Transfer { action, source, target, consumers_elsewhere, items };
            let check = node.mutator.check_target(&transfer).await?;
            planner.add_check(name, check);
            Ok(())
        }
        (Err(obstacle), _) if action == Action::Move => {
            let message = format!("{obstacle} on {}; choose another target", node.name);
            Err(match state {
                None => RepairError::NotFound(message),
                Some(_) => RepairError::Invalid(message),
            })
        }
        _ => Ok(()),
    }
}
