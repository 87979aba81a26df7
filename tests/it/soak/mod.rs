//! Known traffic and jobs on all three brokers, through one fault after another. `make soak` runs it.

mod dead_letters;
mod faults;
mod plants;
mod record;
mod referee;
mod traffic;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use self::dead_letters::Job;
use self::faults::{Dealer, Fault};
use self::record::{Books, DEADLINE_MS, Record, Round};
use self::referee::{FIGURES, RESUME_WITHIN_MS, early_and_late, resumed_after};
use self::world::{BROKERS, World};
use crate::support::artemis::Artemis;
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::{QUICK_STATISTICS, Rabbit};
use crate::support::site::Site;
use crate::support::{let_pass, now, until};

/// Long enough to learn how late verdicts resume, if they do.
const PATIENCE_MS: i64 = 3 * RESUME_WITHIN_MS;

fn setting(name: &str) -> String {
    std::env::var(name).expect("run this with `make soak`, which gives it a disk that it may fill")
}

#[test]
#[ignore = "takes minutes, and a disk of its own: make soak"]
fn every_promise_holds_through_every_fault() {
    let [seed, minutes] =
        ["SOAK_SEED", "SOAK_MINUTES"].map(|it| setting(it).parse::<u32>().unwrap());
    let (artemis, rabbit, kafka) = std::thread::scope(|scope| {
        let rabbit = scope.spawn(|| Rabbit::start("soak", QUICK_STATISTICS));
        let kafka = scope.spawn(|| Kafka::start("soak", ""));
        (Artemis::start(""), rabbit.join().unwrap(), kafka.join().unwrap())
    });
    let (world, sites) = World::start(setting("SOAK_DISK").into(), (artemis, &rabbit, kafka));
    let books = BROKERS.map(|broker| Mutex::new(Books { broker, ..Books::default() }));
    let mut soak = Soak { world, sites, books, record: Record::default() };

    let (mut dealer, began, only) = (Dealer::new(seed.into()), now(), setting("SOAK_ONLY"));
    let length = i64::from(minutes) * 60_000;
    println!("seed {seed}. After each fault, the milliseconds until true verdicts on {BROKERS:?}");
    'decks: for deck in 0.. {
        for fault in dealer.deck() {
            let millis = dealer.length();
            if deck > 0 && now() - began >= length {
                break 'decks;
            }
            // A leak shows only in a long life.
            let is_spared = fault == Fault::KillAgent && deck > 0 && now() - began > length / 2;
            if !is_spared && only.split(',').any(|part| fault.name().contains(part)) {
                soak.play(fault, millis);
            }
        }
    }
    let record = soak.finish();
    report(&record);
    let breaches = referee::judge(&record);
    let mut counts = BTreeMap::<_, usize>::new();
    for (promise, text) in &breaches {
        let count =
            counts.entry((promise, text.split(": ").take(2).collect::<Vec<_>>())).or_default();
        *count += 1;
        if *count <= 3 {
            println!("{promise:?}: {text:.400}");
        }
    }
    assert!(breaches.is_empty(), "{} breaches, of which some are shown above", breaches.len());
    if only.is_empty() {
        println!(
            "no breach, and all {} planted ones were found",
            plants::assert_each_is_found(&record)
        );
    }
}

struct Soak<'a> {
    world: World<'a>,
    sites: [Site<'a>; 3],
    books: [Mutex<Books>; 3],
    record: Record,
}

/// Ends a round's traffic even if the round panics.
struct Whistle<'a>(&'a AtomicBool);

impl Drop for Whistle<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Soak<'_> {
    fn play(&mut self, fault: Fault, millis: i64) {
        let Self { world, sites, books, record } = self;
        world.wait_until_observing();
        let number = record.rounds.len();
        let host = fault.stricken().unwrap_or(number % sites.len());
        let job = Job::prepare(&mut sites[host], &world.agent, number);
        let mut round = Round {
            fault: format!("{number} {}", fault.name()),
            traffic: now()..i64::MAX,
            ended_at: 0,
            stricken: fault.stricken().map(|index| BROKERS[index]),
            clock_error: if let Fault::StepClock(error) = fault { error } else { 0 },
        };
        let is_over = AtomicBool::new(false);
        let resumed = std::thread::scope(|scope| {
            let whistle = Whistle(&is_over);
            for (site, books) in sites.iter_mut().zip(&*books) {
                scope.spawn(move || traffic::drive(site, books, whistle.0));
            }
            // So that requests are open when it strikes.
            let_pass(DEADLINE_MS / 2);
            job.start(&world.agent);
            fault.inflict(world, millis);
            round.ended_at = now();
            books.each_ref().map(|books| wait_for_verdicts(world, books, &round))
        });
        round.traffic.end = now();

        world.wait_until_observing();
        let (replay, left_as) = job.finish(&mut sites[host], &world.agent, &round.fault);
        books[host].get_mut().unwrap().replays.push(replay);
        world.take_spans(record);
        if fault == Fault::KillAgent {
            record.usage.clear();
        }
        let usage = world.usage();
        let lasted = (round.ended_at - round.traffic.start - DEADLINE_MS / 2) as f64 / 1e3;
        let resumed = resumed.map(|it| it.map_or("never".into(), |it| it.to_string())).join(" ");
        println!(
            "{:<48}{lasted:>5.1} s {resumed:>18}   {:.0} MB, {} files, {} threads, {} tasks; job on {}: {left_as}",
            round.fault, usage.megabytes, usage.files, usage.threads, usage.tasks, BROKERS[host]
        );
        record.usage.push(usage);
        record.rounds.push(round);
    }

    fn finish(self) -> Record {
        let Self { mut world, sites, books, mut record } = self;
        until(|| world.count("flows WHERE state = 'AWAITING_REPLY'"), |open| *open == 0);
        until(|| world.count("rr_outbox"), |waiting| *waiting == 0);
        assert!(world.agent.process.end("TERM").success());
        world.take_spans(&mut record);
        for (mut site, books) in sites.into_iter().zip(books) {
            let mut books = books.into_inner().unwrap();
            world.read_flows(&mut books, 0);
            world.read_gaps(&mut books);
            let left = catch_unwind(AssertUnwindSafe(|| site.assert_clean())).err();
            books.leftovers = left.map(|text| format!("{:?}", text.downcast_ref::<String>()));
            record.books.push(books);
        }
        let log = world.agent.log();
        let is_crash =
            |line: &&str| line.contains("; restarting it") && !line.contains("told to panic");
        let is_panic =
            |line: &&str| line.contains("panicked at") && !line.contains("src/faults.rs");
        record.crashes =
            log.lines().filter(|it| is_crash(it) || is_panic(it)).map(str::to_owned).collect();
        let kept = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(kept.join("soak.log"), log).unwrap();
        std::fs::copy(world.disk.join("soak.db"), kept.join("soak.db")).unwrap();
        record
    }
}

fn wait_for_verdicts(world: &World, books: &Mutex<Books>, round: &Round) -> Option<i64> {
    loop {
        let mut books = books.lock().unwrap();
        world.read_flows(&mut books, round.traffic.start);
        let resumed = resumed_after(&books, round);
        if resumed.is_some() || now() - round.ended_at > PATIENCE_MS {
            return resumed;
        }
        drop(books);
        let_pass(1_000);
    }
}

fn report(record: &Record) {
    for books in &record.books {
        let flows = || books.flows.values().flatten();
        let resumed = record.rounds.iter().filter_map(|round| resumed_after(books, round));
        println!(
            "{}: {} calls, {} flows, {} UNKNOWN, {} letters replayed; true verdicts resumed within {:?} ms",
            books.broker,
            books.calls.len(),
            flows().count(),
            flows().filter(|flow| flow.state == "UNKNOWN").count(),
            books.replays.iter().map(|replay| replay.buried).sum::<u64>(),
            resumed.max().unwrap_or_default(),
        );
    }
    for (name, figure, _) in FIGURES {
        early_and_late(&record.usage, figure)
            .into_iter()
            .for_each(|[early, late]| println!("{name}: {early:.0} early and {late:.0} late"));
    }
}
