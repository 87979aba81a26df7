//! The thread that reads one node's packets, and its link with the actors.
//!
//! The thread outlives any actor, because its socket cannot be opened again. It never waits for
//! long: if the pipeline is behind and the ring fills, it drops observations and goes on decoding,
//! which keeps the connections on their frame boundaries.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc as blocking};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::connections::Connections;
use super::packet::Segment;
use super::ring::{BLOCK_TIMEOUT, PacketSocket, Ring};
use super::survey::Survey;
use super::translator::Translator;
use crate::model::capture::wire::audit::Unread;
use crate::model::capture::wire::counters::Counts;
use crate::model::time_bounds::Host;
use crate::model::{GapCause, Interval, Observation, TimeDelta, Timestamp};
use crate::{clock, lock};

/// The most observations that wait for the pipeline. They take less room than their packets, so
/// they outlast a pause of the pipeline that would fill the ring.
const QUEUED_OBSERVATIONS: usize = 16_384;
/// A report waits for this many observations or this long, because each wakes several actors.
const REPORT_SIZE: usize = 256;
const REPORT_DELAY: TimeDelta = TimeDelta::millis(20);
const POLL_PERIOD: TimeDelta = TimeDelta::millis(100);
const PIPELINE_RETRY: Duration = Duration::from_millis(5);

/// What the thread has read since its last report.
#[derive(Debug, Default)]
pub struct Report {
    pub observations: Vec<Observation>,
    pub counts: Counts,
    pub unread: Unread,
    /// The servers whose ports are read, and since when.
    pub captured: Vec<u64>,
    pub since: Timestamp,
    /// All that passed up to this time is in this report or an earlier one.
    pub through: Timestamp,
}

pub struct PacketCapture {
    /// A report takes room in the queue until its permit is dropped.
    pub reports: tokio::sync::Mutex<mpsc::UnboundedReceiver<(Report, OwnedSemaphorePermit)>>,
    surveys: blocking::SyncSender<Arc<Survey>>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    lacking_links: Vec<SocketAddr>,
    failure: Option<String>,
}

impl PacketCapture {
    /// Nothing is captured until the first survey names the ports. The thread ends with this value.
    pub fn start(
        socket: PacketSocket,
        translator: impl Fn() -> Box<dyn Translator> + Send + 'static,
        host: Host,
    ) -> std::io::Result<Self> {
        let (report_sender, reports) = mpsc::unbounded_channel();
        let (surveys, survey_receiver) = blocking::sync_channel(2);
        let state = Arc::<Mutex<State>>::default();
        let room = Arc::new(Semaphore::new(QUEUED_OBSERVATIONS));
        let link =
            Link { reports: report_sender, room, surveys: survey_receiver, state: state.clone() };
        std::thread::Builder::new().name("wire".to_owned()).spawn(move || {
            if let Err(error) = link.run(&socket, || Connections::new(translator(), host)) {
                lock(&link.state).failure = Some(error.to_string());
            }
        })?;
        Ok(Self { reports: reports.into(), surveys, state })
    }

    /// A survey that the thread has no time for is dropped, and the next one makes up for it.
    pub fn add_survey(&self, survey: Arc<Survey>) {
        let _ = self.surveys.try_send(survey);
    }

    /// The clients whose links the next survey should list.
    pub fn lacking_links(&self) -> Vec<SocketAddr> {
        lock(&self.state).lacking_links.clone()
    }

    /// Why the thread has ended, if it has.
    pub fn failure(&self) -> Option<String> {
        lock(&self.state).failure.clone()
    }
}

/// The thread's end of the link.
struct Link {
    reports: mpsc::UnboundedSender<(Report, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    surveys: blocking::Receiver<Arc<Survey>>,
    state: Arc<Mutex<State>>,
}

impl Link {
    fn run(
        &self,
        socket: &PacketSocket,
        connections: impl Fn() -> Connections,
    ) -> std::io::Result<()> {
        let Ok(mut survey) = self.surveys.recv() else { return Ok(()) };
        let mut ring = Ring::open(socket, &survey.ports)?;
        // After a panic the connections are joined afresh, and the time in between is not claimed.
        loop {
            let read = AssertUnwindSafe(|| self.read(&mut ring, connections(), &mut survey));
            if let Ok(outcome) = catch_unwind(read) {
                return outcome;
            }
            ring.read_block(Duration::ZERO, |_, _| {});
            std::thread::sleep(POLL_PERIOD.as_duration());
        }
    }

    fn read(
        &self,
        ring: &mut Ring,
        mut connections: Connections,
        survey: &mut Arc<Survey>,
    ) -> std::io::Result<()> {
        connections.add_survey(survey);
        let mut since = clock::now();
        let (mut checked_at, mut polled_at, mut through) = (since, since, Timestamp::MIN);
        let (mut captured, mut reported_at, mut reported_through) = (Vec::new(), since, since);
        while !self.reports.is_closed() {
            for newer in self.surveys.try_iter() {
                if newer.ports != survey.ports {
                    ring.set_ports(&newer.ports)?;
                    since = clock::now();
                }
                connections.add_survey(&newer);
                *survey = newer;
            }

            // If no block comes in thrice its timeout, every earlier packet has been read.
            let mut read_through = clock::now();
            let offset = clock::offset_from_system();
            ring.read_block(BLOCK_TIMEOUT * 3, |packet, at| {
                read_through = at + offset;
                if let Some(segment) = Segment::of(packet) {
                    connections.add_segment(&segment, read_through);
                }
            });
            let now = clock::now();
            let unchecked = Interval::new(std::mem::replace(&mut checked_at, now), now);
            if ring.has_dropped() {
                connections.shared.unread.add(GapCause::RingOverflow, None, unchecked);
            }
            if !(polled_at..polled_at + POLL_PERIOD).contains(&read_through) {
                polled_at = read_through;
                through = connections.poll(read_through);
                lock(&self.state).lacking_links = connections.lacking_links();
            }
            if !connections.captured.iter().eq(&captured) {
                captured = connections.captured.iter().copied().collect();
                since = since.max(read_through);
            }

            if connections.shared.transfers.output.observations.len() < REPORT_SIZE
                && (reported_at..reported_at + REPORT_DELAY).contains(&now)
            {
                continue;
            }
            reported_at = now;
            let output = std::mem::take(&mut connections.shared.transfers.output);
            let unread = std::mem::take(&mut connections.shared.unread);
            // Until a listed connection has been seen, these ports may be another broker's.
            if !captured.is_empty() {
                let (observations, counts, captured) =
                    (output.observations, output.counts, captured.clone());
                let report = Report { observations, counts, unread, captured, since, through };
                if let Some(dropped) = self.send(report, ring) {
                    let unread = &mut connections.shared.unread;
                    *unread = dropped.unread;
                    let period = Interval::new(reported_through, now);
                    unread.add(GapCause::ObservationsShed, None, period);
                    connections.shared.transfers.output.counts = dropped.counts;
                }
                reported_through = through;
            }
        }
        Ok(())
    }

    /// Gives the report back if the pipeline has no room for it while the ring still has.
    fn send(&self, report: Report, ring: &Ring) -> Option<Report> {
        let weight = report.observations.len().clamp(REPORT_SIZE / 4, QUEUED_OBSERVATIONS) as u32;
        loop {
            if let Ok(permit) = self.room.clone().try_acquire_many_owned(weight) {
                // The caller's loop ends if the receiver has gone.
                let _ = self.reports.send((report, permit));
                return None;
            } else if ring.is_half_full() {
                return Some(report);
            }
            std::thread::sleep(PIPELINE_RETRY);
        }
    }
}
