//! Decides whether a message may be put on a queue, by what the broker would do with it if it
//! expired or died there.

use crate::model::TimeDelta;
use crate::model::repair::Action;

/// Consumers are trusted to reach a message that has at least this long to live.
const SAFE_TIME_TO_LIVE: TimeDelta = TimeDelta::minutes(60);

/// What the broker does with a message that it gives up on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Disposal {
    Kept,
    /// The address has no dead-letter or expiry address for the message.
    NoAddress,
    /// The message is sent to this address, where no queue would take it.
    NoQueue(String),
}

/// What happens to a message that fails or expires in one queue on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub when_dead: Disposal,
    /// The time to live that the address imposes, and what follows when it ends.
    pub when_expired: Option<(TimeDelta, Disposal)>,
}

/// Returns the notes for the preview, or the reason why the messages must not be sent. `queue`
/// names the queue in a sentence. If the messages first failed on another node, `first_death` is
/// the disposal on that node.
pub fn judge(
    queue: &str,
    next_hop: &NextHop,
    action: Action,
    has_consumers: bool,
    first_death: Option<&Disposal>,
) -> Result<Vec<String>, String> {
    let mut notes = Vec::new();
    if let Some((time_to_live, disposal)) = &next_hop.when_expired {
        let expires =
            format!("the queue {queue} expires messages after {}", time_to_live.to_words());
        let discards = match disposal {
            Disposal::Kept => None,
            Disposal::NoAddress => Some("it has no expiry address".to_owned()),
            Disposal::NoQueue(address) => {
                Some(format!("its expiry address {address} has no queue"))
            }
        };
        match discards {
            None => notes.push(format!("{expires}, to its expiry address")),
            Some(why) if has_consumers && *time_to_live >= SAFE_TIME_TO_LIVE => {
                notes.push(format!("{expires} and then discards them, as {why}"))
            }
            Some(why) => return Err(format!("{expires} and would then discard it, as {why}")),
        }
    }

    let why = match &next_hop.when_dead {
        Disposal::Kept => return Ok(notes),
        Disposal::NoAddress => "it has no dead-letter address".to_owned(),
        Disposal::NoQueue(address) => {
            format!("its dead-letter address {address} has no queue for it")
        }
    };
    // Having no dead-letter address at all is a choice. A dead-letter address with no queue is a
    // mistake, and so is having none here when the first node had one.
    let is_mistake =
        next_hop.when_dead != Disposal::NoAddress || first_death == Some(&Disposal::Kept);
    if action == Action::Replay && is_mistake {
        return Err(format!("the queue {queue} would discard it if it failed again, as {why}"));
    }
    if action == Action::Replay || has_consumers {
        notes.push(format!(
            "the queue {queue} discards a message that fails again, as {why}; only the job's archive then has the message"
        ));
    }
    Ok(notes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replay(next_hop: &NextHop, has_consumers: bool) -> Result<usize, String> {
        judge("q", next_hop, Action::Replay, has_consumers, None).map(|notes| notes.len())
    }

    #[test]
    fn an_expiry_that_discards_stops_a_replay_unless_consumers_have_an_hour() {
        let expiring = |minutes, disposal| NextHop {
            when_dead: Disposal::Kept,
            when_expired: Some((TimeDelta::minutes(minutes), disposal)),
        };
        assert_eq!(replay(&expiring(1, Disposal::Kept), false), Ok(1));
        assert_eq!(replay(&expiring(60, Disposal::NoAddress), true), Ok(1));
        assert!(replay(&expiring(60, Disposal::NoAddress), false).is_err());
        assert!(replay(&expiring(59, Disposal::NoQueue("e".into())), true).is_err());
    }

    #[test]
    fn no_dead_letter_address_is_a_note_unless_the_first_death_had_one() {
        let dying = |when_dead| NextHop { when_dead, when_expired: None };
        assert_eq!(replay(&dying(Disposal::Kept), true), Ok(0));
        assert_eq!(replay(&dying(Disposal::NoAddress), true), Ok(1));
        assert!(replay(&dying(Disposal::NoQueue("d".into())), true).is_err());
        let elsewhere = Some(&Disposal::Kept);
        assert!(judge("q", &dying(Disposal::NoAddress), Action::Replay, true, elsewhere).is_err());
        let parked = judge("q", &dying(Disposal::NoQueue("d".into())), Action::Move, false, None);
        assert_eq!(parked, Ok(Vec::new()));
    }
}
