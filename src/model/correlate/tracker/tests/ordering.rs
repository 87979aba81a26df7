//! The final flows depend neither on the order of observations nor on their repetition.

use proptest::prelude::*;

use super::deliveries::{acknowledged, delivered, published};
use super::*;
use crate::model::event::{QueuedState, Stage};
use crate::model::observation::Scope;
use crate::model::testing::seeded;

/// Few distinct times and ids, so that messages collide in every way.
fn any_time() -> impl Strategy<Value = i64> {
    (1..24i64).prop_map(|step| step * 500)
}

const STAGES: u8 = 11;

/// `message` at each stage, as each kind of source reports it at `time`.
fn at_stage(message: MessageEvent, stage: u8, time: i64) -> MessageEvent {
    let queued =
        |state| MessageEvent { stage: Stage::Queued(state), ..message.clone().waiting(time) };
    match stage {
        0 => message,
        1 => published(message),
        2 => published(MessageEvent { broker_id: None, ..message }),
        3 => queued(QueuedState::Unknown),
        4 => queued(QueuedState::Undelivered),
        5 => queued(QueuedState::NoConsumer),
        6 => message.held(time),
        7 => delivered(message, time),
        8 => acknowledged(message, time),
        9 => message.removed(Stage::Expired, at(time)),
        _ => message.removed(Stage::dead_lettered("DLQ".into(), Some(time)), at(time)),
    }
}

/// With `has_wildcard_tap`, a tap copies every reply, so the broker announces none that it lacks.
fn any_observation(has_wildcard_tap: bool) -> impl Strategy<Value = Observation> {
    let requests = (0..6usize, 0..STAGES, any_time()).prop_map(move |(n, stage, later)| {
        let sent = 1_000 + n as i64 * 700;
        let mut request = request(&format!("m{n}"), sent).correlated(["x", "x", "y"][n % 3]);
        request.address = ["orders", "orders.eu"][n / 4].into();
        request.call.has_hidden_id = n == 2;
        let mut event = at_stage(request, stage, sent + later);
        event.call.reply_to_matches_wildcard = has_wildcard_tap && later != 500;
        event
    });
    let echoed = prop::sample::select(vec!["m0", "m1", "m4", "x", "x", "y", "nobody"]);
    let replies = (echoed, any_time(), 0..STAGES, any_time())
        .prop_map(|(id, sent, stage, later)| at_stage(reply(id, sent), stage, sent + later));
    let address = |name: &str| Scope::Address(name.into());
    let scope = prop::sample::select(vec![
        address("orders"),
        address("orders.eu"),
        address("replies"),
        address("replies"),
        Scope::Wildcard,
        Scope::Everything,
    ]);
    prop_oneof![
        9 => requests.prop_map(Observation::from),
        5 => replies.prop_map(Observation::from),
        1 => any_time().prop_map(move |sent| if has_wildcard_tap { reply("", sent) } else { announced(sent) }.into()),
        4 => (scope, any_time(), any_time()).prop_map(|(scope, from, length)| claim(0, scope, during(from - 3_000, from + length))),
        1 => (any_time(), any_time()).prop_map(|(from, length)| consumer_presence(0, &[(from - 2_000, from + length)])),
        1 => any_time().prop_map(deleted),
        1 => (any_time(), 0..3u8).prop_map(|(from, cause)| gap(GapCause::from_repr(cause).unwrap(), from, from + 200)),
    ]
}

proptest! {
    #![proptest_config(seeded(3_000))]

    #[test]
    fn the_final_flows_do_not_depend_on_order_or_repetition(
        (observations, shuffled) in any::<bool>().prop_flat_map(|tap| prop::collection::vec(any_observation(tap), 1..28)).prop_flat_map(|all| {
            let repeated: Vec<_> = all.iter().chain(all.iter().step_by(2)).cloned().collect();
            (Just(all), Just(repeated).prop_shuffle())
        }),
    ) {
        // A pair has been seen on both routes, as that is remembered even if it is later undone.
        let saved = || Saved { routes: vec![("orders".into(), true), ("orders.eu".into(), true)], ..Saved::default() };
        let mut at_once = Bench::with(settings(vec![orders()], 1), saved());
        for observation in observations {
            at_once.see(observation);
        }

        let mut in_steps = Bench::with(settings(vec![orders()], 1), saved());
        for (step, observation) in (0..).zip(shuffled) {
            in_steps.see(observation).flows(step * 500);
        }
        prop_assert_eq!(at_once.flows(50_000), in_steps.flows(50_000));
    }
}
