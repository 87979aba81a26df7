//! Steady calls on one broker for the length of a round, from clients that reconnect as an application's would.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::record::{Books, Call, DEADLINE_MS, DROP_EVERY};
use crate::support::site::Site;
use crate::support::truth::{id_of_call, true_state};
use crate::support::{let_pass, now, until};

pub fn responder_options() -> String {
    format!("drop-every={DROP_EVERY}")
}

/// Keeps the round's calls in `books` up to date, until it is over and each has its fate.
pub fn drive(site: &mut Site, books: &Mutex<Books>, is_over: &AtomicBool) {
    let earlier = books.lock().unwrap().calls.len();
    let note_fates = |site: &mut Site| {
        let mut calls = Vec::from_iter(site.workload.fates().iter().map(|fate| Call {
            id: id_of_call(fate),
            sent_at: fate["sentAt"].as_i64().unwrap(),
            truth: true_state(fate),
            latency: fate["latencyMs"].as_f64(),
        }));
        calls.sort_by_key(|call| call.sent_at);
        let is_settled = calls.iter().all(|call| call.truth != "AWAITING_REPLY");
        books.lock().unwrap().calls.splice(earlier.., calls);
        is_settled
    };
    let queue = site.name("calls");
    let send = format!("send caller=caller queue={queue} count=20 rate=25 timeout={DEADLINE_MS}");
    while !is_over.load(Ordering::Relaxed) {
        if let Err(error) = site.workload.try_run(&send) {
            books.lock().unwrap().errors.push((now(), error));
            reconnect(site);
        }
        note_fates(site);
    }
    until(|| note_fates(site), |is_settled| *is_settled);
    site.workload.run("forget");
}

fn reconnect(site: &mut Site) {
    let start = site.client_commands(&responder_options());
    let attempt = || {
        let_pass(250);
        for name in ["caller", "responder"] {
            let _ = site.workload.try_run(&format!("stop name={name}"));
        }
        site.workload.try_run(&start)
    };
    until(attempt, Result::is_ok).unwrap();
}
