//! Who calls whom: each route's totals by requester, operation and responder.
//!
//! A route has at most [`MAX_CALLS`] rows in one period, and further ones share a row whose three
//! names are [`OTHER`].

use std::collections::BTreeMap;

use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::Result;
use crate::model::bounds::OTHER;
use crate::model::explain::why::is_failed;
use crate::model::{Flow, Name, State};

const MAX_CALLS: i64 = 200;

/// The requester, the operation and the responder, as far as each is known.
pub type CallNames = [Option<Name>; 3];

/// As a change to stored totals, the counts may be negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallTotals {
    pub flows: i64,
    pub failed: i64,
    pub unknown: i64,
}

/// Keyed by the broker, the route and the call's names.
pub type Calls = BTreeMap<(Name, Name, CallNames), CallTotals>;

impl CallTotals {
    pub(super) fn add_flow(&mut self, flow: &Flow, sign: i64) {
        self.flows += sign;
        self.failed += sign * i64::from(is_failed(flow.state));
        self.unknown += sign * i64::from(flow.state == State::Unknown);
    }

    pub fn merge(&mut self, other: Self) {
        self.flows += other.flows;
        self.failed += other.failed;
        self.unknown += other.unknown;
    }

    /// Adds this change to one period of one route. The totals of an old flow's second may have been
    /// deleted by the time the flow is amended, so counts are clamped at zero.
    pub(super) fn write(
        self,
        connection: &Connection,
        (span, start, route): (i64, i64, i64),
        names: &CallNames,
    ) -> Result<()> {
        let run = |statement: &str, [requester, operation, responder]: [&str; 3]| {
            let Self { flows, failed, unknown } = self;
            let values = params![
                span, start, route, requester, operation, responder, flows, failed, unknown
            ];
            connection.prepare_cached(statement)?.execute(values)
        };
        const UPDATE: &str = "UPDATE rr_rollup_call SET flows = max(flows + ?7, 0), failed = max(failed + ?8, 0), unknown = max(unknown + ?9, 0)
            WHERE (span, start, route, requester, operation, responder) = (?1, ?2, ?3, ?4, ?5, ?6)";
        const INSERT: &str = "INSERT INTO rr_rollup_call VALUES (?1, ?2, ?3, ?4, ?5, ?6, max(?7, 0), max(?8, 0), max(?9, 0))";
        let mut names = names.each_ref().map(|name| name.as_deref().unwrap_or_default());
        if self == Self::default() || run(UPDATE, names)? > 0 {
            return Ok(());
        }
        let mut count = connection.prepare_cached(
            "SELECT count(*) FROM rr_rollup_call WHERE span = ? AND start = ? AND route = ?",
        )?;
        if count.query_row((span, start, route), |row| row.get::<_, i64>(0))? >= MAX_CALLS {
            names = [OTHER; 3];
            if run(UPDATE, names)? > 0 {
                return Ok(());
            }
        }
        run(INSERT, names).map(drop)
    }
}

/// Sums the rows that meet the SQL `condition`, by route id and names, busiest first.
pub(super) fn sum(
    connection: &Connection,
    condition: &str,
) -> Result<Vec<(i64, CallNames, CallTotals)>> {
    let mut select = connection.prepare(&format!(
        "SELECT route, nullif(requester, ''), nullif(operation, ''), nullif(responder, ''), sum(flows) AS total, sum(failed), sum(unknown)
        FROM rr_rollup_call WHERE {condition} GROUP BY +route, requester, operation, responder HAVING total > 0 ORDER BY total DESC"
    ))?;
    let rows = select.query_map([], |row| {
        let totals = CallTotals { flows: row.get(4)?, failed: row.get(5)?, unknown: row.get(6)? };
        Ok((row.get(0)?, [row.get(1)?, row.get(2)?, row.get(3)?], totals))
    });
    rows?.collect()
}
