//! Timed taps: full capture for a while, with no restart.

use std::time::Duration;

use axum::Json;
use axum::http::{Method, StatusCode};
use serde::Deserialize;
use utoipa::IntoParams;

use super::access::Admin;
use super::body::Body;
use super::problem::Query;
use super::relay::{Call, IsRelayed};
use super::{Agent, Answer, Problem, Shared, audit, views};
use crate::actors::WatchedBroker;
use crate::clock;
use crate::model::capture::profile::Visibility;
use crate::model::capture::tap::{TapChange, TapSpec};
use crate::model::cluster::Member;
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::model::explain::plural::agreeing;
use crate::model::flow::Capture;
use crate::model::glob::Glob;
use crate::model::time_input::parse_duration;
use crate::model::{Name, TimeDelta, Timestamp};
use crate::query::snapshot::{BrokerSnapshot, Depth};

const LONGEST_TAP: TimeDelta = TimeDelta::minutes(7 * 24 * 60);
const MAX_TAPS: usize = 100;
const LONGEST_ROUTE: usize = 1_024;
/// How long a request waits for a tap to be installed on the broker or removed from it.
const TAP_CHANGE_TIMEOUT: Duration = Duration::from_secs(20);
/// The name of the tap on every route.
const EVERY_ROUTE: &str = "*";

/// The taps that are in force.
#[utoipa::path(get, path = "/api/v1/taps", operation_id = "taps", params(BrokerParam), responses((status = 200, body = views::Taps)))]
pub async fn list(
    agent: Shared,
    relayed: IsRelayed,
    Query(place): Query<BrokerParam>,
) -> Answer<views::Taps> {
    let (own, others) = by_tap_leader(&agent, place.broker.as_deref(), &relayed)?;
    let mut all = views::Taps::default();
    for broker in own {
        all.taps.extend(broker.taps_in_force().iter().map(|spec| describe(broker, spec)));
        all.notes.extend(notes_now(&agent, broker).await);
    }
    for (broker, tap_leader) in others {
        all.add(
            agent
                .call(&tap_leader, Call::new(Method::GET, "taps", &[("broker", Some(&broker))]))
                .await?,
        );
    }
    Ok(Json(all))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct BrokerParam {
    broker: Option<String>,
}

impl views::Taps {
    fn add(&mut self, other: Self) {
        self.taps.extend(other.taps);
        self.notes.extend(other.notes);
    }
}

/// The brokers whose taps this agent controls, then the other brokers, each with the member to ask.
type TapLeaders<'a> = (Vec<&'a WatchedBroker>, Vec<(Name, Member)>);

fn by_tap_leader<'a>(
    agent: &'a Agent,
    name: Option<&str>,
    relayed: &IsRelayed,
) -> Result<TapLeaders<'a>, Problem> {
    let mut others = agent.foreign_brokers();
    others.retain(|(foreign, _)| !relayed.0 && name.is_none_or(|name| *name == **foreign));
    let mut own =
        if name.is_some() && !others.is_empty() { Vec::new() } else { named(agent, name)? };
    own.retain(|broker| {
        let tap_leader = broker
            .cluster_state
            .as_ref()
            .filter(|_| !relayed.0)
            .and_then(|it| it.remote_tap_leader());
        let Some(tap_leader) = tap_leader else { return true };
        others.push((broker.config.name.clone(), tap_leader));
        false
    });
    Ok((own, others))
}

async fn notes_now(agent: &Agent, broker: &WatchedBroker) -> Vec<Note> {
    agent
        .queries
        .cluster_snapshot(Depth::Queues)
        .await
        .broker(&broker.config.name)
        .map(notes)
        .unwrap_or_default()
}

/// Starts a tap, or gives a running one a new end. It answers once the tap is in place.
#[utoipa::path(
    post, path = "/api/v1/taps", operation_id = "startTap", request_body = views::TapRequest,
    responses((status = 200, body = views::Taps), (status = 400, body = Problem), (status = 403, body = Problem), (status = 409, body = Problem))
)]
pub async fn start(
    agent: Shared,
    admin: Admin,
    relayed: IsRelayed,
    Body(mut request): Body<views::TapRequest>,
) -> Answer<views::Taps> {
    let length =
        parse_duration(&request.r#for).map_err(|error| Problem::bad_parameter("for", error))?;
    if length > LONGEST_TAP {
        return Err(Problem::bad_parameter("for", r#"give 7d at most, or set capture = "tap""#));
    }
    let route = route(&request.route)?;
    if request.broker.is_none() {
        request.broker = Some(broker_for(&agent, None, route.as_ref())?.config.name.to_string());
    }
    if let Some((_, tap_leader)) =
        by_tap_leader(&agent, request.broker.as_deref(), &relayed)?.1.pop()
    {
        return agent
            .call(&tap_leader, Call::new(Method::POST, "taps", &[]).by(&admin, Some(&request)))
            .await
            .map(Json);
    }

    let broker = broker_for(&agent, request.broker.as_deref(), route.as_ref())?;
    if broker.sees_all_untapped() {
        let message =
            format!("broker {} shows every request already, with no tap", broker.config.name);
        let remedy = match broker.config.capture {
            Capture::Wire => {
                "none is needed, unless gaps show unread traffic: then set capture = \"tap\""
            }
            _ => "none is needed",
        };
        let notes = vec![Note::new(NoteKind::NotTapped, message, remedy)];
        return Ok(Json(views::Taps { taps: Vec::new(), notes }));
    }

    let earlier = broker.taps_in_force();
    if earlier.iter().any(|spec| spec.route == route && spec.until.is_none()) {
        let detail =
            "every route is tapped already, with no end; `brokerscope tap --stop` ends that";
        return Err(Problem::new(StatusCode::CONFLICT, detail));
    }
    if earlier.len() >= MAX_TAPS {
        let detail = format!("{MAX_TAPS} taps are running; stop some, or tap a pattern");
        return Err(Problem::new(StatusCode::CONFLICT, detail));
    }

    let now = clock::now();
    let since = earlier.iter().find(|spec| spec.route == route).map_or(now, |spec| spec.since);
    let spec = TapSpec { route, since, until: Some(now + length), is_configured: false };
    let record = |action, detail| {
        audit::record(&agent, &admin, action, &broker.config.name, name(&spec), Some(detail))
    };
    record("TAP_START", format!("until {}", (now + length).to_iso())).await?;

    let failure = broker.change_taps(TAP_CHANGE_TIMEOUT, TapChange::Start(spec.clone()));
    if let Some(failure) = failure.await.filter(|failure| failure.is_permanent()) {
        broker.change_taps(TAP_CHANGE_TIMEOUT, TapChange::Stop(vec![spec.clone()])).await;
        record("TAP_REFUSED", failure.to_string()).await?;
        return Err(Problem::new(StatusCode::CONFLICT, failure.to_string()));
    }
    Ok(Json(views::Taps {
        taps: vec![describe(broker, &spec)],
        notes: notes_now(&agent, broker).await,
    }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Selection {
    broker: Option<String>,
    /// As it was given when the tap was started. Without it, every tap stops.
    route: Option<String>,
}

/// Stops taps, a configured one too, and answers with those that it stopped.
#[utoipa::path(
    delete, path = "/api/v1/taps", operation_id = "stopTaps", params(Selection),
    responses((status = 200, body = views::Taps), (status = 403, body = Problem))
)]
pub async fn stop(
    agent: Shared,
    admin: Admin,
    relayed: IsRelayed,
    Query(selection): Query<Selection>,
) -> Answer<views::Taps> {
    let only = selection.route.as_deref().map(route).transpose()?;
    let is_chosen = |spec: &TapSpec| only.as_ref().is_none_or(|route| *route == spec.route);
    let mut stopped = views::Taps::default();
    let (own, others) = by_tap_leader(&agent, selection.broker.as_deref(), &relayed)?;
    for (broker, tap_leader) in others {
        let call = Call::new(
            Method::DELETE,
            "taps",
            &[("broker", Some(&broker)), ("route", selection.route.as_deref())],
        );
        stopped.add(agent.call(&tap_leader, call.by(&admin, None::<&()>)).await?);
    }
    for broker in own {
        let specs: Vec<_> = broker.taps_in_force().into_iter().filter(is_chosen).collect();
        if specs.is_empty() {
            continue;
        }
        for spec in &specs {
            // A failure to write the audit log is only logged: a tap must stop even on a full disk.
            let recorded =
                audit::record(&agent, &admin, "TAP_STOP", &broker.config.name, name(spec), None)
                    .await;
            if let Err(problem) = recorded {
                tracing::warn!("{}", problem.detail);
            }
        }
        let failure = broker.change_taps(TAP_CHANGE_TIMEOUT, TapChange::Stop(specs.clone())).await;
        stopped.taps.extend(
            specs
                .iter()
                .map(|spec| views::Tap { in_place: failure.is_some(), ..describe(broker, spec) }),
        );
        stopped.notes.extend(failure.map(|failure| {
            Note::new(
                NoteKind::BrokerNotObserved,
                failure.to_string(),
                "none is needed: the agent keeps trying",
            )
        }));
    }
    Ok(Json(stopped))
}

/// Parses a route pattern. `None` stands for every route.
fn route(text: &str) -> Result<Option<Glob>, Problem> {
    let route = Glob::new(text.trim());
    if !(1..=LONGEST_ROUTE).contains(&route.pattern().len()) {
        return Err(Problem::bad_parameter(
            "route",
            "give a request address, a pattern, or * for every route",
        ));
    }
    Ok(Some(route).filter(|route| route.pattern() != EVERY_ROUTE))
}

fn name(spec: &TapSpec) -> &str {
    spec.route.as_ref().map_or(EVERY_ROUTE, Glob::pattern)
}

fn named<'a>(agent: &'a Agent, name: Option<&str>) -> Result<Vec<&'a WatchedBroker>, Problem> {
    name.map_or(Ok(agent.brokers.iter().map(|broker| &**broker).collect()), |name| {
        Ok(vec![agent.broker(name)?])
    })
}

/// Returns the broker on which `route` is traced. Fails if there is none, or more than one.
fn broker_for<'a>(
    agent: &'a Agent,
    name: Option<&str>,
    route: Option<&Glob>,
) -> Result<&'a WatchedBroker, Problem> {
    let mut brokers = named(agent, name)?;
    brokers.retain(|broker| {
        let rules = &broker.config.routes.get();
        let is_declared =
            |route: &Glob| rules.declared.iter().any(|rule| route.matches(rule.request.pattern()));
        route.is_none_or(|route| {
            rules.may_trace(route.pattern()) || (route.literal().is_none() && is_declared(route))
        })
    });
    match brokers[..] {
        [broker] => Ok(broker),
        [] => Err(Problem::bad_parameter(
            "route",
            "this matches no declared route; `brokerscope stats` lists them",
        )),
        _ => {
            Err(Problem::bad_parameter("broker", "the route could be on several brokers; name one"))
        }
    }
}

fn describe(broker: &WatchedBroker, spec: &TapSpec) -> views::Tap {
    let report = broker.tap_report.borrow();
    views::Tap {
        broker: broker.config.name.to_string(),
        route: name(spec).to_owned(),
        since: spec.since.to_iso(),
        until: spec.until.map(Timestamp::to_iso),
        in_place: report.began_at >= spec.since && report.error.is_none(),
    }
}

pub fn cost(broker: &WatchedBroker) -> Option<Note> {
    broker.adapter.nodes().iter().find_map(|node| Some(node.tap.as_ref()?.control.cost()))
}

/// What a broker's taps leave out, and what they cost.
pub fn notes(broker: &BrokerSnapshot) -> Vec<Note> {
    let specs = broker.taps_in_force();
    if specs.is_empty() {
        let ended = broker.tap_report.borrow().self_ended.clone();
        return Vec::from_iter(ended.map(|(_, note)| note));
    }
    let mut notes = Vec::from_iter(
        broker.adapter.nodes().iter().find_map(|node| node.tap.as_ref()?.control.obstacle()),
    );
    // Always show the cost of a tap that copies every address, since such a tap is too expensive to
    // leave running unnoticed.
    let tap = broker.adapter.nodes().iter().find_map(|node| node.tap.clone());
    if let Some(tap) = tap
        && tap.capture.profile().visibility == Visibility::AllAddresses
    {
        notes.push(tap.control.cost());
    }

    let left_out = broker.tap_report.borrow().left_out;
    if left_out > 0 {
        let message = format!(
            "{left_out} not tapped, because there are too many",
            left_out = agreeing(left_out, "address is", "addresses are")
        );
        notes.push(Note::new(
            NoteKind::NotTapped,
            message,
            "declare routes and replies by pattern, or tap fewer routes",
        ));
    }

    let views = broker.current_views();
    let is_missing = |address: &&str| {
        views.iter().all(|(_, view)| !view.snapshot.addresses.contains_key(*address))
    };
    let named = specs.iter().filter_map(|spec| spec.route.as_ref()?.literal());
    notes.extend(named.filter(is_missing).filter(|_| !views.is_empty()).map(|address| {
        let message = format!("{address} has no queue yet, and is tapped ahead of that");
        Note::new(
            NoteKind::NoSuchAddress,
            message,
            "check its spelling against `brokerscope queues`",
        )
    }));
    notes
}
