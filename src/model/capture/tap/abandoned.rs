//! Tells a tap whose agent is gone from one whose agent is starting or reconnecting.

use std::collections::BTreeMap;

use crate::model::stats::findings::{Finding, FindingKind, Severity};
use crate::model::{Name, TimeDelta, Timestamp};

const UNREAD_ALLOWED: TimeDelta = TimeDelta::seconds(5);

/// A tap that makes the broker copy messages which nothing reads.
#[derive(Clone, Debug)]
pub struct UnreadTap {
    /// The address to which the tap sends its copies.
    pub address: Name,
    pub message: String,
    pub remedy: String,
}

#[derive(Debug, Default)]
pub struct AbandonedTaps {
    unread_since: BTreeMap<Name, Timestamp>,
}

impl AbandonedTaps {
    /// Takes all taps that are unread now, and returns a finding for each that has been unread for
    /// `UNREAD_ALLOWED`.
    pub fn update(&mut self, unread: Vec<UnreadTap>, now: Timestamp) -> Vec<Finding> {
        let earlier = std::mem::take(&mut self.unread_since);
        let mut findings = Vec::new();
        for UnreadTap { address, message, remedy } in unread {
            let since = earlier.get(&address).copied().unwrap_or(now);
            self.unread_since.insert(address.clone(), since);
            if now - since >= UNREAD_ALLOWED {
                findings.push(Finding {
                    kind: FindingKind::AbandonedTap,
                    severity: Severity::Warning,
                    queue: address.clone(),
                    address,
                    node: None,
                    client: None,
                    since,
                    message,
                    remedy: remedy.into(),
                });
            }
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tap_that_stays_unread_is_a_finding() {
        let tap =
            UnreadTap { address: "copies".into(), message: String::new(), remedy: String::new() };
        let mut taps = AbandonedTaps::default();
        let rounds = [(0, true), (4, false), (6, true), (10, true), (11, true), (20, false)];
        let found = rounds.map(|(second, is_unread)| {
            let unread = if is_unread { vec![tap.clone()] } else { Vec::new() };
            taps.update(unread, Timestamp::from_seconds(second))
                .first()
                .map(|finding| finding.since)
        });
        assert_eq!(found, [None, None, None, None, Some(Timestamp::from_seconds(6)), None]);
    }
}
