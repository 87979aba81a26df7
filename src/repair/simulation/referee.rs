//! Checks a job's record against what really happened to each message.

use std::collections::BTreeMap;

use super::scenario::Scenario;
use super::world::{Incident, Kind, SOURCE, World};
use crate::lock;
use crate::model::repair::{Action, GONE, Item, ItemState, JobState};

macro_rules! require {
    ($holds:expr, $($breach:tt)*) => {
        if !$holds {
            return Err(format!($($breach)*));
        }
    };
}

/// Checks what must hold whenever the job has stopped. `incident` is the one planned for the
/// scenario, whether or not it has happened.
pub fn check(scenario: &Scenario, incident: Option<Incident>) -> Result<(), String> {
    let world = lock(&scenario.world);
    let incident = incident.filter(|_| world.has_had_incident);
    check_messages(scenario, &world, incident)?;
    check_ending(scenario, &world, incident)
}

fn check_messages(
    scenario: &Scenario,
    world: &World,
    incident: Option<Incident>,
) -> Result<(), String> {
    let action = scenario.plan.action;
    let items = scenario.records.items.iter();
    let items: BTreeMap<u64, &Item> =
        items.filter_map(|item| Some((item.identity?, item))).collect();
    let mut places = BTreeMap::<u64, usize>::new();
    let stored = world.queues.values().flat_map(|queue| &queue.messages);
    // A record that is copied from a log is meant to be there twice.
    let stays = |is_original: bool| is_original && world.kind == Kind::Log && !action.may_destroy();
    let queued = stored.filter(|it| !stays(it.is_original) || !world.sent.contains_key(&it.number));
    let archived = scenario.records.archive.iter().filter(|_| action.may_destroy());
    for number in queued.map(|it| &it.number).chain(&world.consumed).chain(archived) {
        *places.entry(*number).or_default() += 1;
    }
    let originals = world.queues[SOURCE].messages.iter().filter(|message| message.is_original);
    let originals: Vec<u64> = originals.map(|message| message.number).collect();
    // A job that selects by count takes whatever is at the head, even if others have changed that.
    let has_head_changed = world.kind == Kind::HeadOnly
        && matches!(
            incident,
            Some(
                Incident::SecondReader
                    | Incident::SecondConsumer
                    | Incident::EmptyBroker
                    | Incident::CutConnection
            )
        );
    // Removals that a crashed broker has forgotten show only when the job is resumed.
    let is_settled = world.in_force != Some(Incident::BrokerCrash);

    let reused_ids =
        (5_000..5_400).filter(|number| items.contains_key(number) || places.contains_key(number));
    for number in scenario.numbers.iter().copied().chain(reused_ids) {
        let count = places.get(&number).copied().unwrap_or(0);
        let is_with_others = world.taken_by_others.contains(&number);
        require!(count > 0 || is_with_others, "message {number} is lost");
        let is_there = originals.contains(&number);
        let is_sent = world.sent.contains_key(&number);
        let Some(item) = items.get(&number) else {
            let is_untouched = !is_sent && count <= 1 && (is_there || is_with_others);
            require!(is_untouched, "message {number} is in no item, and was touched");
            continue;
        };
        require!(
            scenario.previewed.contains(&number) || has_head_changed,
            "message {number} was not previewed"
        );
        let is_in_doubt = matches!(item.state, ItemState::InDoubt | ItemState::Acting);
        // A removal's archive has a message from its first try on.
        let is_awaiting_removal = action.may_destroy() && item.is_open();
        require!(
            count <= 1 || is_in_doubt || is_awaiting_removal || !is_settled,
            "message {number} is doubled, and {}",
            item.state
        );
        match item.state {
            ItemState::Done if is_settled => {
                require!(
                    !is_there || stays(true),
                    "message {number} is done, and still in the queue"
                );
                let goes_to_holding =
                    item.target == scenario.plan.holding_queue.as_deref().map(Into::into);
                require!(
                    is_sent || item.target.is_none() || goes_to_holding,
                    "message {number} is done, and was not sent"
                );
                let needs_no_archive = world.kind == Kind::Atomic && !action.may_destroy();
                // If others have changed the head, a message that was dead-lettered again can be
                // taken twice.
                let taken = scenario.records.items.iter().filter(|it| it.identity == Some(number));
                let takings = if has_head_changed { taken.count() } else { 1 };
                let copies = scenario.records.archive.iter().filter(|it| **it == number).count();
                require!(
                    copies == takings || (copies == 0 && needs_no_archive),
                    "message {number} is archived {copies} times"
                );
            }
            ItemState::Pending | ItemState::Skipped => {
                require!(!is_sent, "message {number} is {}, and was sent", item.state);
                require!(
                    !is_there || item.reason.as_deref() != Some(GONE),
                    "message {number} is gone, and still in the queue"
                );
            }
            _ => require!(incident.is_some(), "message {number} is in doubt for no cause"),
        }
    }
    let is_connection_lost = matches!(
        incident,
        Some(
            Incident::AgentCrash
                | Incident::BrokerCrash
                | Incident::CutConnection
                | Incident::EmptyBroker
        )
    );
    require!(world.returned.is_empty() || is_connection_lost, "messages were given back");
    Ok(())
}

fn check_ending(
    scenario: &Scenario,
    world: &World,
    incident: Option<Incident>,
) -> Result<(), String> {
    let ending = scenario.endings.last().expect("the job has run");
    let died_again = scenario.records.progress.died_again;
    require!(died_again <= world.deaths.len() as u64, "{died_again} are said to have died again");
    if ending.state == JobState::Done {
        require!(scenario.open_items().next().is_none(), "the job is done, with items left");
        let items = &scenario.records.items;
        let has_acted = items.iter().any(|item| item.state != ItemState::Skipped);
        require!(has_acted || items.is_empty(), "the job is done, and skipped everything");
    }
    require!(
        ending.message.is_some() || matches!(ending.state, JobState::Done | JobState::Cancelled),
        "the job stopped with no reason"
    );
    if scenario.plan.action != Action::Replay
        || scenario.endings.len() > 1
        || incident == Some(Incident::EmptyBroker)
    {
        return Ok(());
    }
    let fails_all =
        |target: &str| world.queues[target].consumer.is_some_and(|it| it.fails_every == 1);
    for (target, sent) in world.sent_to.iter().filter(|(target, _)| fails_all(target)) {
        require!(*sent <= 20, "{sent} were sent to {target}, whose consumer fails them all");
    }
    let have_all_failed =
        !world.sent_to.is_empty() && world.sent_to.keys().all(|target| fails_all(target));
    require!(
        !have_all_failed || ending.state != JobState::Done,
        "the job is done, and all its messages fail"
    );
    Ok(())
}
