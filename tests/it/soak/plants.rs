//! Faults that are planted in a real record, to show that the referee would find each kind.

use super::record::{Books, Flow, Record};
use super::referee::{Promise, judge};

/// The flow of the last call that has one in this state.
fn last_in<'a>(books: &'a mut Books, state: &str) -> (String, &'a mut Flow) {
    let has_it = |id: &&String| books.flows.get(*id).is_some_and(|it| it[0].state == state);
    let id = books.calls.iter().rev().map(|call| &call.id).find(has_it).unwrap().clone();
    (id.clone(), &mut books.flows.get_mut(&id).unwrap()[0])
}

type Plant = fn(&mut Record);

const PLANTS: [(Promise, Plant); 12] = [
    (Promise::NoFalseVerdict, |it| {
        last_in(&mut it.books[0], "COMPLETED").1.state = "ORPHANED".into()
    }),
    (Promise::NoFalseVerdict, |it| {
        let id = last_in(&mut it.books[1], "COMPLETED").1.id.clone();
        it.exported.get_mut(&id).unwrap().insert("TIMED_OUT".into());
    }),
    (Promise::FlowOrGap, |it| {
        let (id, _) = last_in(&mut it.books[2], "COMPLETED");
        it.books[2].flows.remove(&id);
    }),
    (Promise::FlowOrGap, |it| it.books[0].gaps.clear()),
    (Promise::VerdictsResume, |it| {
        let failures =
            it.books[0].flows.values_mut().flatten().filter(|it| it.state == "TIMED_OUT");
        failures.for_each(|flow| flow.state = "UNKNOWN".into());
    }),
    (Promise::SpansArrive, |it| {
        let id = last_in(&mut it.books[0], "TIMED_OUT").1.id.clone();
        it.exported.remove(&id);
    }),
    (Promise::NoLetterLost, |it| it.books[1].replays[0].replayed.retain(|number| *number != 7)),
    (Promise::NoLetterLost, |it| it.books[0].replays[0].replayed.push(7)),
    (Promise::ApplicationsUnharmed, |it| {
        let round = it.rounds.iter().find(|round| round.stricken.is_none()).unwrap();
        it.books[0].errors.push((round.ended_at, "refused".into()));
    }),
    (Promise::NothingLeft, |it| it.books[1].leftovers = Some("a queue".into())),
    (Promise::UsageFlat, |it| {
        (0..).zip(&mut it.usage).for_each(|(n, it)| it.files += f64::from(n))
    }),
    (Promise::NoCrash, |it| it.crashes.push("a panic".into())),
];

/// Returns how many were planted.
pub fn assert_each_is_found(faultless: &Record) -> usize {
    for (number, (promise, plant)) in PLANTS.into_iter().enumerate() {
        let mut record = faultless.clone();
        plant(&mut record);
        let is_found = judge(&record).iter().any(|(broken, _)| *broken == promise);
        assert!(is_found, "the referee missed planted fault {number}, against {promise:?}");
    }
    PLANTS.len()
}
