//! What a seed decides on every broker: the dead letters, the consumers, the job and the fault.

use std::ops::Range;

use fastrand::Rng;

/// Queues 0 and 1 are where the dead letters failed. This one is the target of a move.
pub const PARKED: usize = 2;
/// The queue where messages fail after the preview.
pub const LATE: usize = 3;
pub const QUEUE_COUNT: usize = 4;

/// Dead letters that arrive between the preview and the start.
pub const LATECOMERS: Group = Group { origin: LATE, numbers: 1_000..1_008, is_red: true };
/// Dead letters that take the place of those that a broker has lost.
pub const STRANGERS: Group = Group { origin: LATE, numbers: 2_000..2_060, is_red: true };
/// Live messages in targets and bystander queues are numbered from here.
pub const FIRST_RESIDENT: u64 = 3_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Replay,
    Move,
    Purge,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    All,
    /// The first half.
    Limit,
    /// Those that failed on queue 0.
    Origin,
    /// The red ones.
    Filter,
    /// Every third.
    Ids,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consumer {
    Absent,
    Succeeds,
    Fails,
    FailsSlowly,
    /// It fails one message in seven.
    FailsSome,
}

impl Consumer {
    pub fn fails_all(self) -> bool {
        matches!(self, Self::Fails | Self::FailsSlowly)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    AgentKilled,
    ConnectionCut,
    DiskFull,
    /// Another client holds some dead letters for a while, and gives them back.
    ReaderHolds,
    /// Another client removes some dead letters after the preview.
    ReaderTakes,
    /// The target is deleted after the preview, and declared again once the job has stopped.
    TargetAway,
    /// The dead-letter queue is deleted in mid-job, declared again and given other messages.
    SourceRemade,
    BrokerKilled,
    Alarm,
    /// The broker is killed, comes back with no data, and is given other messages.
    NewVolume,
}

/// Messages that fail one after another on the same queue.
#[derive(Clone, Debug)]
pub struct Group {
    pub origin: usize,
    pub numbers: Range<u64>,
    pub is_red: bool,
}

impl Group {
    pub fn count(&self) -> u64 {
        self.numbers.end - self.numbers.start
    }
}

#[derive(Debug)]
pub struct Scenario {
    pub action: Action,
    pub selection: Selection,
    pub rate: Option<u64>,
    pub groups: Vec<Group>,
    /// The characters that are added to each body.
    pub padding: u64,
    pub consumers: [Consumer; QUEUE_COUNT],
    /// Whether the operator mends failing consumers before resuming.
    pub is_mended: bool,
    pub has_latecomers: bool,
    pub fault: Option<Fault>,
    /// A fault in mid-job strikes after this many writes to the archive, and then this delay.
    pub strike_after_writes: u32,
    pub strike_delay_ms: u64,
    /// How far into the archive the disk is full.
    pub free_bytes: u64,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Scenario {
    pub fn generate(rng: &mut Rng, faults: &[Fault]) -> Self {
        use Action::{Delete, Move, Purge, Replay};
        let fault = rng.bool().then(|| pick(rng, faults));
        let action = match fault {
            Some(Fault::TargetAway | Fault::Alarm) => pick(rng, &[Replay, Replay, Move]),
            _ => pick(rng, &[Replay, Replay, Replay, Replay, Replay, Move, Move, Purge, Delete]),
        };
        let selection = {
            use Selection::{All, Filter, Ids, Limit, Origin};
            match action {
                Purge => pick(rng, &[All, All, Limit]),
                Delete => pick(rng, &[Origin, Filter, Ids]),
                Replay | Move => pick(rng, &[All, All, All, All, Limit, Origin, Filter, Ids]),
            }
        };
        let rate = pick(rng, &[None, None, Some(60), Some(200)]);
        let groups = generate_groups(rng, fault.is_some());
        let padding = if fault == Some(Fault::DiskFull) { 8_000 } else { 0 };
        let mut scenario = Self {
            action,
            selection,
            rate,
            free_bytes: rng.u64(..=padding * groups[0].count()),
            groups,
            padding,
            consumers: [Consumer::Absent; QUEUE_COUNT],
            is_mended: rng.bool(),
            has_latecomers: rng.bool(),
            fault,
            strike_after_writes: if rate.is_some() { rng.u32(1..=2) } else { 1 },
            strike_delay_ms: pick(rng, &[0, 2, 5, 10, 20, 40]),
        };
        if !scenario.needs_still_queues() {
            scenario.attach_consumers(rng);
        }
        scenario
    }

    fn attach_consumers(&mut self, rng: &mut Rng) {
        use Consumer::{Absent, Fails, FailsSlowly, FailsSome, Succeeds};
        let choices: &[Consumer] = match self.action {
            Action::Replay => &[Absent, Absent, Succeeds, Succeeds, Fails, FailsSlowly, FailsSome],
            _ => &[Absent, Succeeds],
        };
        for target in self.targets() {
            self.consumers[target] = pick(rng, choices);
        }
    }

    /// A crash can lose or repeat what a consumer or a TTL has just done, and a deleted queue takes
    /// second deaths with it. Neither could be told from a fault of the agent.
    pub fn needs_still_queues(&self) -> bool {
        use Fault::{BrokerKilled, NewVolume, SourceRemade, TargetAway};
        matches!(self.fault, Some(BrokerKilled | NewVolume | SourceRemade | TargetAway))
    }

    /// For a source on which a job can only go from the head.
    pub fn select_from_head(&mut self) {
        if self.selection != Selection::Limit {
            self.selection = Selection::All;
        }
        if self.action == Action::Delete {
            self.action = Action::Purge;
        }
    }

    pub fn letter_count(&self) -> u64 {
        self.groups.iter().map(Group::count).sum()
    }

    pub fn limit(&self) -> u64 {
        self.letter_count().div_ceil(2)
    }

    pub fn group_of(&self, number: u64) -> Option<&Group> {
        self.groups.iter().find(|group| group.numbers.contains(&number))
    }

    /// Whether a job may take this message. A limit picks among those that it may.
    pub fn selects(&self, number: u64) -> bool {
        self.group_of(number).is_some_and(|group| match self.selection {
            Selection::All | Selection::Limit => true,
            Selection::Origin => group.origin == 0,
            Selection::Filter => group.is_red,
            Selection::Ids => number.is_multiple_of(3),
        })
    }

    pub fn selected_count(&self) -> u64 {
        match self.selection {
            Selection::Limit => self.limit(),
            _ => (0..self.letter_count()).filter(|number| self.selects(*number)).count() as u64,
        }
    }

    pub fn target_of(&self, number: u64) -> Option<usize> {
        match self.action {
            Action::Replay => self.group_of(number).map(|group| group.origin),
            Action::Move => Some(PARKED),
            Action::Purge | Action::Delete => None,
        }
    }

    /// The queues that the job could send to.
    pub fn targets(&self) -> Vec<usize> {
        let is_target = |queue: &usize| {
            self.groups.iter().any(|group| self.target_of(group.numbers.start) == Some(*queue))
        };
        (0..QUEUE_COUNT).filter(is_target).collect()
    }

    /// The queues that have to exist, besides the dead-letter queue.
    pub fn queues(&self) -> Vec<usize> {
        let has_strangers = matches!(self.fault, Some(Fault::SourceRemade | Fault::NewVolume));
        let is_needed = |queue: &usize| match *queue {
            PARKED => self.action == Action::Move,
            LATE => self.has_latecomers || has_strangers,
            origin => self.groups.iter().any(|group| group.origin == origin),
        };
        (0..QUEUE_COUNT).filter(is_needed).collect()
    }

    pub fn labels(&self) -> Vec<String> {
        let mut labels = vec![
            format!("action {:?}", self.action),
            format!("selection {:?}", self.selection),
            self.fault.map_or("fault None".to_owned(), |fault| format!("fault {fault:?}")),
        ];
        for target in self.targets() {
            labels.push(format!("consumer {:?}", self.consumers[target]));
        }
        labels
    }
}

/// The first group is red and fails on queue 0, so that no selection is empty.
fn generate_groups(rng: &mut Rng, is_faulted: bool) -> Vec<Group> {
    let is_smaller_than_trial = !is_faulted && rng.u8(..6) == 0;
    let sizes = if is_smaller_than_trial { 1..6 } else { 25..60 };
    let mut groups: Vec<Group> = Vec::new();
    for index in 0..rng.usize(1..=3) {
        let start = groups.last().map_or(0, |group| group.numbers.end);
        groups.push(Group {
            origin: if index == 0 { 0 } else { rng.usize(..2) },
            numbers: start..start + rng.u64(sizes.clone()),
            is_red: index != 1,
        });
    }
    groups
}

/// The names of one run's queues, which no other run on the broker has.
#[derive(Debug)]
pub struct Names(pub String);

impl Names {
    pub fn of(&self, role: &str) -> String {
        format!("{}.{role}", self.0)
    }

    pub fn source(&self) -> String {
        self.of("dlq")
    }

    pub fn queue(&self, index: usize) -> String {
        self.of(["orders", "invoices", "parked", "late"][index])
    }
}
