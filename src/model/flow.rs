//! A request and what became of it, in the words that users see.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, FromRepr, IntoStaticStr};
use utoipa::ToSchema;

use super::trace_context::TraceContext;
use super::{FlowId, Name, TimeDelta, Timestamp};

/// Declares a list of public names. The numbers are stored in SQLite, so they never change.
macro_rules! vocabulary {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(Display, EnumIter, EnumString, FromRepr, IntoStaticStr, ToSchema)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        #[strum(serialize_all = "SCREAMING_SNAKE_CASE", ascii_case_insensitive)]
        #[repr(u8)]
        pub enum $name { $($(#[$variant_doc])* $variant = $code,)* }
    };
}

vocabulary! {
    State {
        Completed = 0,
        LateReply = 1,
        DeadLettered = 2,
        AwaitingReply = 3,
        Unknown = 4,
        Orphaned = 5,
        ResponderDropped = 6,
        TimedOut = 7,
        OrphanedReply = 8,
        ErrorReply = 9,
    }
}

impl State {
    pub fn is_answered(self) -> bool {
        matches!(self, Self::Completed | Self::LateReply | Self::ErrorReply)
    }

    /// True where it is proven that no reply came in time.
    pub fn is_unanswered(self) -> bool {
        matches!(self, Self::Orphaned | Self::ResponderDropped | Self::TimedOut)
    }

    /// The strength of the evidence behind a state. Once the evidence for a verdict has left
    /// memory, only a state of a higher rank replaces it.
    pub fn rank(self) -> u8 {
        match self {
            Self::AwaitingReply => 0,
            Self::Unknown | Self::OrphanedReply => 1,
            Self::Orphaned | Self::ResponderDropped | Self::TimedOut => 2,
            Self::DeadLettered => 3,
            Self::Completed | Self::LateReply | Self::ErrorReply => 4,
        }
    }
}

vocabulary! {
    /// The proof behind a failure, or the blind spot behind `UNKNOWN`.
    Reason {
        NeverDelivered = 1,
        Expired = 2,
        NoReplySent = 3,
        AfterDeadline = 4,
        AfterCallerLeft = 5,
        ReplyNotReceived = 6,
        ReplyNotVisible = 10,
        ReplyQueueDeleted = 11,
        UnjoinableIds = 12,
        AmbiguousReply = 13,
        RouteUnconfirmed = 14,
        BrokerUnreachable = 15,
        AgentStopped = 16,
        ObservationsShed = 17,
        UnwatchedNode = 18,
        CaptureIncomplete = 19,
        RecordsDeleted = 20,
        ReplyTopicUnread = 21,
        ReaderChanged = 22,
        MemberLost = 23,
        ShardMoved = 24,
        NotForwarded = 25,
        ClockStepped = 26,
        RequestNotCaptured = 30,
        NoSuchRequest = 31,
        NotRouted = 40,
        NoFinalReply = 41,
        NoReplyOrRejected = 42,
        RequeueLoop = 43,
        ReplyOnWrongPartition = 44,
        ReplyIdInOtherForm = 45,
        ReplyUnreadable = 46,
        Rejected = 47,
        Refused = 48,

        TlsTraffic = 50,
        UndecodedProtocol = 51,
        UnreadConnection = 52,
        RingOverflow = 53,
        PacketsMissing = 54,
        ConnectionJoined = 55,
        UncapturedNode = 56,
    }
}

impl Reason {
    pub fn explain(self) -> &'static str {
        match self {
            Self::NeverDelivered => "no consumer had been given the request",
            Self::Expired => "the request expired on the broker",
            Self::NoReplySent => {
                "every message sent to the reply address is accounted for, and none answers it"
            }
            Self::AfterDeadline => "the reply came after the deadline",
            Self::AfterCallerLeft => "the reply came after the caller's reply queue was deleted",
            Self::ReplyNotReceived => "a reply was sent, but no consumer was given it in time",
            Self::ReplyNotVisible => "a reply may have been consumed without being seen",
            Self::ReplyQueueDeleted => {
                "the temporary reply queue was deleted, as it also is after a successful call"
            }
            Self::UnjoinableIds => "a reply was seen whose id cannot be joined to a request",
            Self::AmbiguousReply => "a reply came that may answer this request or another one",
            Self::RouteUnconfirmed => {
                "no reply has ever been seen on this discovered route, or to this operation, so the sender may not expect one"
            }
            Self::BrokerUnreachable => "a broker node could not be reached at the time",
            Self::AgentStopped => "brokerscope was not running at the time",
            Self::ObservationsShed => "brokerscope was overloaded and dropped observations",
            Self::UnwatchedNode => "the cluster has a node that is not listed in `urls`",
            Self::CaptureIncomplete => "the capture may have missed messages at the time",
            Self::RecordsDeleted => "records of the time were deleted before they were read",
            Self::ReplyTopicUnread => {
                "the reply topic's records of the time have not all been read"
            }
            Self::ReaderChanged => "another member of the cluster was taking over the reading",
            Self::MemberLost => "a member of the cluster was dead, slow or out of reach",
            Self::ClockStepped => "the agent's clock stepped, so the wait cannot be timed",
            Self::ShardMoved => {
                "the reply may have gone to another member while the cluster changed"
            }
            Self::NotForwarded => "another member may have seen the reply, and does not forward",
            Self::RequestNotCaptured => "its request may have passed without being seen",
            Self::NoSuchRequest => "every request of the time was seen, and it answers none",
            Self::NotRouted => "the broker routed the request to no queue",
            Self::NoFinalReply => {
                "the responder reported progress or a retry, but sent no final reply"
            }
            Self::NoReplyOrRejected => {
                "timed out or rejected: no reply was sent, and the tap cannot see this queue's dead letters"
            }
            Self::RequeueLoop => "the request was delivered again and again, and no reply was sent",
            Self::ReplyOnWrongPartition => {
                "a reply was sent, but to another partition than the one that the caller asked for"
            }
            Self::ReplyIdInOtherForm => {
                "a reply was sent, but with the request's id in another form, such as text for bytes"
            }
            Self::Rejected => "the consumer rejected the request, and sent no reply",
            Self::Refused => "the broker refused the request",
            Self::TlsTraffic => "a connection used TLS, which cannot be read from the wire",
            Self::UndecodedProtocol => {
                "a connection used a protocol that is not read from the wire"
            }
            Self::UnreadConnection => "the broker had a connection on no port that was being read",
            Self::RingOverflow => "packets came faster than brokerscope read them",
            Self::PacketsMissing => "a TCP stream had a hole, as a packet was not captured",
            Self::ConnectionJoined => {
                "a connection that was joined in the middle carried a message that could not be read"
            }
            Self::UncapturedNode => "a broker node had no agent that read its packets",
            Self::ReplyUnreadable => {
                "a reply was seen, but whether it is an error could not be read"
            }
        }
    }
}

vocabulary! {
    ReplyKind {
        Queue = 0,
        Topic = 1,
        Temporary = 2,
    }
}

vocabulary! {
    /// What the reply was joined on, strongest first.
    MatchedBy {
        MessageId = 0,
        CorrelationId = 1,
        Header = 2,
        Destination = 3,
    }
}

vocabulary! {
    LatencySource {
        Broker = 0,
        Observed = 1,
        Message = 2,
        Wire = 3,
    }
}

vocabulary! {
    DeadlineSource {
        Route = 0,
        Expiration = 1,
        Default = 2,
    }
}

vocabulary! {
    Capture {
        Sample = 0,
        Tap = 1,
        Wire = 2,
    }
}

vocabulary! {
    /// Why there is a gap in coverage.
    GapCause {
        BrokerUnreachable = 0,
        AgentStopped = 1,
        ObservationsShed = 2,
        UnwatchedNode = 3,
        CaptureIncomplete = 4,
        RecordsDeleted = 5,
        ReaderChanged = 6,
        MemberLost = 7,
        ClockStepped = 8,
        TlsTraffic = 9,
        UndecodedProtocol = 10,
        UnreadConnection = 11,
        RingOverflow = 12,
        PacketsMissing = 13,
        ConnectionJoined = 14,
        UncapturedNode = 15,
    }
}

impl GapCause {
    /// Whether requests may also have gone uncounted, and not just unseen.
    pub fn hides_counters(self) -> bool {
        matches!(
            self,
            Self::BrokerUnreachable
                | Self::AgentStopped
                | Self::UnwatchedNode
                | Self::RecordsDeleted
                | Self::ReaderChanged
                | Self::MemberLost
        )
    }

    pub fn reason(self) -> Reason {
        match self {
            Self::BrokerUnreachable => Reason::BrokerUnreachable,
            Self::AgentStopped => Reason::AgentStopped,
            Self::ObservationsShed => Reason::ObservationsShed,
            Self::UnwatchedNode => Reason::UnwatchedNode,
            Self::CaptureIncomplete => Reason::CaptureIncomplete,
            Self::RecordsDeleted => Reason::RecordsDeleted,
            Self::ReaderChanged => Reason::ReaderChanged,
            Self::MemberLost => Reason::MemberLost,
            Self::ClockStepped => Reason::ClockStepped,
            Self::TlsTraffic => Reason::TlsTraffic,
            Self::UndecodedProtocol => Reason::UndecodedProtocol,
            Self::UnreadConnection => Reason::UnreadConnection,
            Self::RingOverflow => Reason::RingOverflow,
            Self::PacketsMissing => Reason::PacketsMissing,
            Self::ConnectionJoined => Reason::ConnectionJoined,
            Self::UncapturedNode => Reason::UncapturedNode,
        }
    }
}

vocabulary! {
    /// A step in a flow's timeline.
    EventKind {
        Requested = 0,
        SeenWaiting = 1,
        SeenDelivered = 2,
        CallerLeft = 3,
        Expired = 4,
        DeadLettered = 5,
        Replied = 6,
        Verdict = 7,
        /// Unlike `SEEN_DELIVERED`, this is the time of the delivery itself.
        Delivered = 8,
        /// The last reply that said that more were to come.
        Progress = 9,
        /// The last attempt of a call that its framework retried.
        Retried = 10,
        /// The last time that the broker delivered the request again.
        Redelivered = 11,
        Acknowledged = 12,
        /// The consumer rejected the request, and did not ask for it to be requeued.
        Rejected = 13,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReplyTo {
    pub kind: ReplyKind,
    pub address: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Latency {
    pub value: TimeDelta,
    /// The true latency is within this much of `value`.
    pub error: TimeDelta,
    pub source: LatencySource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Deadline {
    pub at: Timestamp,
    pub source: DeadlineSource,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    pub kind: EventKind,
    pub at: Timestamp,
    pub detail: Option<Name>,
    /// For `DEAD_LETTERED`.
    pub dead_letter: Option<DlqLocation>,
}

impl Event {
    pub fn new(kind: EventKind, at: Timestamp, detail: Option<Name>) -> Self {
        Self { kind, at, detail, dead_letter: None }
    }
}

/// Where a request lay as a dead letter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[schema(as = DeadLetter)]
pub struct DlqLocation {
    pub queue: String,
    /// The broker's own id of the message, where it is known.
    pub id: Option<String>,
}

impl std::fmt::Display for DlqLocation {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.id {
            Some(id) => write!(formatter, "message {id} in {}", self.queue),
            None => write!(formatter, "in {}", self.queue),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flow {
    pub id: FlowId,
    /// `None` only for an orphan reply whose reply address does not serve exactly one route.
    pub request_address: Option<Name>,
    pub reply_to: ReplyTo,
    pub state: State,
    pub reason: Option<Reason>,
    pub correlation_id: Option<Name>,
    pub request_message_id: Option<Name>,
    /// When the request was sent, or for an orphan reply, when the reply was sent.
    pub started_at: Timestamp,
    pub deadline: Option<Deadline>,
    pub replied_at: Option<Timestamp>,
    pub latency: Option<Latency>,
    pub matched_by: Option<MatchedBy>,
    pub reply_count: u32,
    pub capture: Capture,
    pub trace: Option<TraceContext>,
    /// What was seen between the request and its reply.
    pub events: Vec<Event>,
    pub labels: Labels,
    /// The client that sent the request, if the source shows it.
    pub producer: Option<Name>,
    pub redeliveries: u32,
}

/// The names that a flow's messages, its clients or its route give it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Labels {
    pub convention: Option<Name>,
    /// The method, task or pattern.
    pub operation: Option<Name>,
    /// The exception's class or the error's code, and never its text.
    pub error_type: Option<Name>,
    pub requester: Option<Name>,
    pub responder: Option<Name>,
}

impl Flow {
    /// An orphan reply is a failure only when its request cannot just have been missed.
    pub fn is_failure(&self) -> bool {
        match self.state {
            State::Completed | State::AwaitingReply | State::Unknown => false,
            State::OrphanedReply => self.reason == Some(Reason::NoSuchRequest),
            _ => true,
        }
    }

    /// The trace that holds this flow's spans. An unsampled caller's trace is never stored, so
    /// the flow then gets its own.
    pub fn trace_id(&self) -> [u8; 16] {
        let parent = self.trace.as_ref().filter(|parent| parent.sampled);
        parent.map_or_else(|| self.id.trace_id(), |parent| parent.trace_id)
    }

    /// How long the request waited in its queue, if its publication and its delivery were both seen.
    pub fn queued_for(&self) -> Option<TimeDelta> {
        let queued = self.event(EventKind::Delivered)?.at - self.started_at;
        Some(self.latency.map_or(queued, |latency| queued.min(latency.value)))
    }

    /// From the request's first delivery to its reply.
    pub fn in_responder_for(&self) -> Option<TimeDelta> {
        Some(self.latency?.value - self.queued_for()?)
    }

    /// The client that the request was first delivered to.
    pub fn consumer(&self) -> Option<&Name> {
        self.event(EventKind::Delivered)?.detail.as_ref()
    }

    pub fn event(&self, kind: EventKind) -> Option<&Event> {
        self.events.iter().find(|event| event.kind == kind)
    }
}
