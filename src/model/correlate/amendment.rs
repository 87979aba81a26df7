//! Decides what a tracker's report means for a flow that may be stored already.
//!
//! The tracker forgets flows, and may later find one of their messages again. It then knows less than
//! the store does. A flow may also have had its verdict from another member, before a handoff. These
//! rules keep a weaker verdict from replacing a stronger one, and any verdict from being counted or
//! exported twice.

use crate::model::{FlowId, State};

/// The flow that the store holds for the reported message.
#[derive(Clone, Copy, Debug)]
pub struct StoredVerdict {
    pub id: FlowId,
    pub state: State,
    /// The tracker has forgotten the message since it reported this.
    pub was_forgotten: bool,
}

/// What to do besides storing the flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Update {
    /// The flow is new or in a new state, which metrics and the live feed are told.
    pub has_new_state: bool,
    /// The flow had a verdict before this report.
    pub is_amendment: bool,
    /// The flow has a new verdict, which is exported.
    pub has_new_verdict: bool,
    /// The verdict goes into the flow's timeline. A plain success needs no entry there.
    pub adds_verdict_event: bool,
}

/// `imported` is the state in which another member has counted and exported the flow. Returns
/// `None` if the report is to be ignored.
pub fn decide(
    id: FlowId,
    state: State,
    stored: Option<StoredVerdict>,
    imported: Option<State>,
) -> Option<Update> {
    if let Some(stored) = stored
        && stored.was_forgotten
        && (stored.id != id || state.rank() <= stored.state.rank())
    {
        return None;
    }
    let is_verdict = |state: &State| *state != State::AwaitingReply;
    let stored_state = stored.map(|stored| stored.state);
    let previous = stored_state.filter(is_verdict).or(imported).or(stored_state);
    let has_new_state = previous != Some(state);
    let is_amendment = previous.as_ref().is_some_and(is_verdict);
    let has_new_verdict = has_new_state && is_verdict(&state);
    let adds_verdict_event = has_new_verdict && (is_amendment || state != State::Completed);
    Some(Update { has_new_state, is_amendment, has_new_verdict, adds_verdict_event })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: FlowId = FlowId(1);

    fn stored(state: State, was_forgotten: bool) -> Option<StoredVerdict> {
        Some(StoredVerdict { id: ID, state, was_forgotten })
    }

    #[test]
    fn a_message_that_is_found_again_replaces_only_a_weaker_verdict() {
        let forgotten = stored(State::TimedOut, true);
        for weaker in [State::AwaitingReply, State::Unknown, State::Orphaned] {
            assert_eq!(decide(ID, weaker, forgotten, None), None);
        }
        assert!(decide(ID, State::LateReply, forgotten, None).unwrap().is_amendment);
        assert_eq!(decide(FlowId(2), State::LateReply, forgotten, None), None);
    }

    #[test]
    fn a_first_success_is_exported_and_leaves_no_event() {
        let update =
            decide(ID, State::Completed, stored(State::AwaitingReply, false), None).unwrap();
        assert!(update.has_new_verdict && !update.is_amendment && !update.adds_verdict_event);
    }

    #[test]
    fn another_members_verdict_is_not_exported_again_but_can_be_amended() {
        let imported = Some(State::TimedOut);
        let same = decide(ID, State::TimedOut, None, imported).unwrap();
        assert!(!same.has_new_state && !same.has_new_verdict);
        let late = decide(ID, State::LateReply, None, imported).unwrap();
        assert!(late.has_new_verdict && late.is_amendment && late.adds_verdict_event);
    }
}
