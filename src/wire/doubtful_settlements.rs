//! Acknowledgements and rejections on a session that is older than the capture, and may be transacted.
//!
//! They wait for a commit or a rollback. If neither comes, the session's later ones count at once.
//! A session's sends say nothing about this, because Core transacts the two separately.

use foldhash::{HashMap, HashSet};

use super::unsettled::Request;
use crate::model::Timestamp;
use crate::model::event::Stage;
use crate::protocols::traffic::action::TransactionId;

/// Past this many in all, a session stops waiting.
const MAX_WAITING: usize = 8_192;
const MAX_SESSIONS_OF_CONNECTION: usize = 65_536;

/// A connection, and the transaction that one of its sessions may have.
type Session = (u64, TransactionId);

pub struct Settled {
    pub request: Request,
    pub stage: Stage,
    pub at: Timestamp,
}

#[derive(Default)]
pub struct DoubtfulSettlements {
    /// Oldest first.
    waiting: HashMap<Session, Vec<Settled>>,
    count: usize,
    /// By connection.
    untransacted: HashMap<u64, HashSet<TransactionId>>,
}

impl DoubtfulSettlements {
    pub fn is_untransacted(&self, (connection, id): Session) -> bool {
        self.untransacted.get(&connection).is_some_and(|sessions| sessions.contains(&id))
    }

    /// Returns the settlements that wait no longer.
    pub fn add(&mut self, session: Session, settled: Settled) -> Vec<Settled> {
        self.waiting.entry(session).or_default().push(settled);
        self.count += 1;
        if self.count > MAX_WAITING { self.take_as_untransacted(session) } else { Vec::new() }
    }

    fn take(&mut self, session: Session) -> Vec<Settled> {
        let taken = self.waiting.remove(&session).unwrap_or_default();
        self.count -= taken.len();
        taken
    }

    fn take_as_untransacted(&mut self, session: Session) -> Vec<Settled> {
        let sessions = self.untransacted.entry(session.0).or_default();
        if sessions.len() < MAX_SESSIONS_OF_CONNECTION {
            sessions.insert(session.1);
        }
        self.take(session)
    }

    /// Returns what the commit or the rollback applies to.
    pub fn end_transaction(&mut self, session: Session) -> Vec<Settled> {
        if let Some(sessions) = self.untransacted.get_mut(&session.0) {
            sessions.remove(&session.1);
        }
        self.take(session)
    }

    /// Returns the settlements of the sessions that have waited since before `time`.
    pub fn take_older_than(&mut self, time: Timestamp) -> Vec<Settled> {
        let due = self.waiting.iter().filter(|(_, waiting)| waiting[0].at < time);
        let due = Vec::from_iter(due.map(|(session, _)| *session));
        due.into_iter().flat_map(|session| self.take_as_untransacted(session)).collect()
    }

    pub fn oldest(&self) -> Option<Timestamp> {
        self.waiting.values().map(|waiting| waiting[0].at).min()
    }

    /// Returns what still waits on a connection that has ended.
    pub fn forget(&mut self, connection: u64) -> Vec<Settled> {
        self.untransacted.remove(&connection);
        let sessions = Vec::from_iter(self.waiting.keys().filter(|it| it.0 == connection).copied());
        sessions.into_iter().flat_map(|session| self.take(session)).collect()
    }
}
