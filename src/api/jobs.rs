//! Plans, starts, cancels and reports jobs.

use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use utoipa::IntoParams;

use super::access::Admin;
use super::body::Body;
use super::problem::{Path, Query};
use super::relay::{Call, IsRelayed};
use super::repair_views::{Job, JobMessage, JobMessages, Jobs, Reasons, Start};
use super::views::PartialResult;
use super::{Agent, Answer, Problem, Shared, download, flows};
use crate::model::Timestamp;
use crate::model::repair::{ItemState, JobState};
use crate::repair::{Confirmation, RepairError, Request, undo_obstacle};
use crate::store::{self, ItemCounts, JobFilter};

async fn describe(agent: &Agent, id: &str) -> Answer<Job> {
    // Check this before reading the job. A job stores its final state before it stops counting as
    // running, so the other order could show a finished job as interrupted.
    let was_running = agent.jobs.is_running(id);
    let job = agent.jobs.job(id).await?;
    let counts = agent.jobs.counts(&job).await?;
    let diff = if job.plan.edited { agent.jobs.edit_difference(id).await } else { None };
    Ok(Json(Job {
        diff,
        ..view(job, &counts, was_running, was_running || agent.jobs.is_running(id))
    }))
}

fn view(job: store::Job, counts: &ItemCounts, was_running: bool, is_running: bool) -> Job {
    let may_undo = !is_running && undo_obstacle(&job, counts).is_none();
    let store::Job { id, state, message, created_at, mut plan, progress, archive_bytes, .. } = job;
    let exists = |path: &String| std::path::Path::new(path).exists();
    let has_archive = archive_bytes > 0 && plan.archive.as_ref().is_some_and(exists);
    // The archive of a replay or a move is eventually deleted. Hide its path after that.
    if archive_bytes > 0 && !has_archive && !plan.keeps_archive() {
        plan.archive = None;
    }
    let (state, message) = match state {
        JobState::Running if !is_running => (JobState::Interrupted, message),
        // Show the job as running until it has released its queue. Otherwise a client that sees the
        // job end could have its next job refused.
        _ if was_running && state != JobState::Planned => (JobState::Running, None),
        _ => (state, message),
    };

    let unanswered = if state == JobState::Running { 0 } else { counts.count(ItemState::Acting) };
    let reasons = counts.0.iter().filter_map(|(state, reason, count)| {
        Some(Reasons { state: *state, reason: reason.clone()?, count: *count })
    });
    let unsettled = (unanswered > 0).then(|| Reasons {
        state: ItemState::Acting,
        reason: "the broker was asked and its answer was lost; resuming the job settles that"
            .to_owned(),
        count: unanswered,
    });
    Job {
        id,
        state,
        message,
        created_at: created_at.to_iso(),
        plan,
        done: counts.count(ItemState::Done),
        skipped: counts.count(ItemState::Skipped),
        in_doubt: counts.count(ItemState::InDoubt) + unanswered,
        died_again: progress.died_again,
        reasons: reasons.chain(unsettled).collect(),
        undoable: may_undo && has_archive,
        has_archive,
        diff: None,
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Listing {
    /// One state, or several with commas between.
    state: Option<String>,
    queue: Option<String>,
    /// From 1 to 10,000. The default is 100.
    limit: Option<u32>,
    /// The `nextCursor` of the page before.
    cursor: Option<String>,
}

/// The latest jobs.
#[utoipa::path(get, path = "/api/v1/jobs", operation_id = "jobs", params(Listing), responses((status = 200, body = Jobs)))]
pub async fn list(
    agent: Shared,
    relayed: IsRelayed,
    Query(listing): Query<Listing>,
) -> Answer<Jobs> {
    let limit = flows::limit(listing.limit)?;
    let states = listing.state.iter().flat_map(|it| it.split(',')).map(|it| it.trim().parse());
    let states = states.collect::<Result<_, _>>().map_err(|_| {
        Problem::bad_parameter(
            "state",
            "give PLANNED, RUNNING, INTERRUPTED, DONE, FAILED or CANCELLED",
        )
    })?;
    let before = listing.cursor.as_deref().map(|it| it.trim().parse().map(Timestamp)).transpose();
    let before = before.map_err(|_| {
        Problem::bad_parameter("cursor", "pass the `nextCursor` of an earlier answer")
    })?;
    let filter = JobFilter { states, queue: listing.queue.clone(), before };
    let stored = agent.jobs.store(move |store| {
        let jobs = store.jobs(&filter, limit)?.into_iter();
        let counted = |job: store::Job| match job.state {
            JobState::Running => Ok((None, job)),
            _ => Ok((Some(store.counts(&job)?), job)),
        };
        jobs.map(counted).collect::<store::Result<Vec<_>>>()
    });
    let mut jobs = Vec::new();
    for (counts, job) in stored.await? {
        jobs.push(match counts.filter(|_| !agent.jobs.is_running(&job.id)) {
            Some(counts) => view(job, &counts, false, false),
            None => Job { diff: None, ..describe(&agent, &job.id).await?.0 },
        });
    }
    let mut partial_result = PartialResult::default();
    if !relayed.0 {
        let Listing { state, queue, cursor, .. } = &listing;
        let limit_text = Some(limit.to_string());
        let parameters =
            [("state", state), ("queue", queue), ("cursor", cursor), ("limit", &limit_text)];
        let call =
            Call::new(Method::GET, "jobs", &parameters.map(|(name, it)| (name, it.as_deref())));
        let (others, answered) = agent.call_all::<Jobs>(call).await;
        jobs.extend(others.into_iter().flat_map(|theirs| theirs.jobs));
        jobs.sort_by(|left, right| right.created_at.cmp(&left.created_at));
        jobs.truncate(limit as usize);
        partial_result = answered.and(agent.queries.absent_since(Timestamp::MIN));
    }
    let last = jobs.last().filter(|_| jobs.len() == limit as usize);
    let planned_at = last.and_then(|last| last.created_at.parse::<jiff::Timestamp>().ok());
    let next_cursor = planned_at.map(|at| at.as_microsecond().to_string());
    Ok(Json(Jobs { jobs, next_cursor, partial_result }))
}

/// One job, and how far it has got.
#[utoipa::path(get, path = "/api/v1/jobs/{id}", operation_id = "job", params(("id" = String, Path)), responses((status = 200, body = Job), (status = 404, body = Problem)))]
pub async fn one(agent: Shared, Path(id): Path<String>) -> Answer<Job> {
    describe(&agent, &id).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query, rename_all = "camelCase")]
pub struct Mode {
    /// Only freeze the selection.
    dry_run: Option<bool>,
}

/// Plans a job, and with `confirm` starts it at once.
#[utoipa::path(
    post, path = "/api/v1/jobs", operation_id = "createJob", params(Mode), request_body = Request,
    responses((status = 200, body = Job), (status = 400, body = Problem), (status = 403, body = Problem), (status = 404, body = Problem), (status = 409, body = Problem))
)]
pub async fn create(
    agent: Shared,
    admin: Admin,
    Query(mode): Query<Mode>,
    Body(request): Body<Request>,
) -> Answer<Job> {
    let confirmation = match (mode.dry_run, request.confirm.clone()) {
        (Some(true), _) => None,
        (_, None) => {
            return Err(Problem::bad_parameter(
                "confirm",
                "give the queue's name to act, or ask with ?dryRun=true for a preview",
            ));
        }
        (_, Some(confirm)) => {
            Some(Confirmation { confirm, override_cap: request.override_cap, rate: request.rate })
        }
    };
    if let Some(confirmation) = &confirmation {
        confirmation.check(&request.queue)?;
    }

    let broker = &agent.jobs.broker_handle(request.broker.as_deref())?.config.name;
    let is_on_one_node = request.select.as_ref().is_some_and(|select| select.node.is_some());
    let left_out =
        if is_on_one_node { Vec::new() } else { agent.left_out(broker, &request.queue).await };
    let id = agent.jobs.plan(&request, &admin.0, left_out).await?;
    if let Some(confirmation) = confirmation {
        agent.jobs.start(&id, &confirmation, &admin.0).await?;
    }
    describe(&agent, &id).await
}

/// Starts a planned job, or resumes one that has stopped.
#[utoipa::path(
    post, path = "/api/v1/jobs/{id}/start", operation_id = "startJob", params(("id" = String, Path)), request_body = Start,
    responses((status = 200, body = Job), (status = 400, body = Problem), (status = 403, body = Problem), (status = 409, body = Problem))
)]
pub async fn start(
    agent: Shared,
    admin: Admin,
    Path(id): Path<String>,
    Body(start): Body<Start>,
) -> Answer<Job> {
    agent.jobs.start(&id, &start.into(), &admin.0).await?;
    describe(&agent, &id).await
}

impl From<Start> for Confirmation {
    fn from(Start { confirm, override_cap, rate }: Start) -> Self {
        Self { confirm, override_cap, rate }
    }
}

/// Plans the job that puts back what a delete or a purge has removed, and with `confirm` starts it
/// at once. A job has only one such undo, and each call returns that.
#[utoipa::path(
    post, path = "/api/v1/jobs/{id}/undo", operation_id = "undoJob", params(("id" = String, Path)), request_body = Start,
    responses((status = 200, body = Job), (status = 403, body = Problem), (status = 404, body = Problem), (status = 409, body = Problem))
)]
pub async fn undo(
    agent: Shared,
    admin: Admin,
    Path(id): Path<String>,
    Body(start): Body<Start>,
) -> Answer<Job> {
    let undo = agent.jobs.plan_undo(&id, &admin.0).await?;
    if !start.confirm.is_empty() {
        agent.jobs.start(&undo, &start.into(), &admin.0).await?;
    }
    describe(&agent, &undo).await
}

/// The messages that a job has archived, one JSON object on each line. It needs the admin token.
#[utoipa::path(
    get, path = "/api/v1/jobs/{id}/archive", operation_id = "jobArchive", params(("id" = String, Path)),
    responses((status = 200, content_type = "application/x-ndjson", body = String), (status = 403, body = Problem), (status = 404, body = Problem))
)]
pub async fn archive(agent: Shared, _: Admin, Path(id): Path<String>) -> Result<Response, Problem> {
    let job = agent.jobs.job(&id).await?;
    let missing =
        |why| Problem::new(StatusCode::NOT_FOUND, format!("job {id} has no archive: {why}"));
    let path = job.plan.archive.as_ref().filter(|_| job.archive_bytes > 0);
    let path = std::path::Path::new(path.ok_or_else(|| missing("it has archived no message"))?);
    let file = std::fs::File::open(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => missing("the file has expired, or has been moved"),
        _ => RepairError::of_file("read", path, &error).into(),
    })?;
    Ok(download::response(file, job.archive_bytes, &format!("job-{id}"), &[], ()))
}

/// Stops a job after the batch that is under way.
#[utoipa::path(
    post, path = "/api/v1/jobs/{id}/cancel", operation_id = "cancelJob", params(("id" = String, Path)),
    responses((status = 200, body = Job), (status = 403, body = Problem), (status = 409, body = Problem))
)]
pub async fn cancel(agent: Shared, admin: Admin, Path(id): Path<String>) -> Answer<Job> {
    agent.jobs.cancel(&id, &admin.0).await?;
    describe(&agent, &id).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Selection {
    /// `PENDING`, `DONE`, `SKIPPED` or `IN_DOUBT`.
    state: Option<String>,
    /// From 1 to 10,000. The default is 100.
    limit: Option<u32>,
    /// The `nextCursor` of the page before.
    cursor: Option<u32>,
}

/// What became of each of a job's messages.
#[utoipa::path(
    get, path = "/api/v1/jobs/{id}/messages", operation_id = "jobMessages", params(("id" = String, Path), Selection),
    responses((status = 200, body = JobMessages), (status = 404, body = Problem))
)]
pub async fn messages(
    agent: Shared,
    Path(id): Path<String>,
    Query(selection): Query<Selection>,
) -> Answer<JobMessages> {
    let states = match selection.state.map(|state| state.trim().replace('-', "_").parse()) {
        None => Vec::new(),
        Some(Ok(ItemState::InDoubt)) => vec![ItemState::InDoubt, ItemState::Acting],
        Some(Ok(state)) => vec![state],
        Some(Err(_)) => {
            return Err(Problem::bad_parameter("state", "give PENDING, DONE, SKIPPED or IN_DOUBT"));
        }
    };

    let job = agent.jobs.job(&id).await?;
    let limit = flows::limit(selection.limit)? as usize;
    let from = selection.cursor.unwrap_or(0);
    let items =
        agent.jobs.store(move |store| store.items(&job, &states, from.into(), limit + 1)).await?;
    let messages = items.iter().take(limit).map(|item| JobMessage {
        id: item.id.to_string(),
        node: item.node.to_string(),
        target: item.target.as_deref().map(str::to_owned),
        state: item.state,
        reason: item.reason.as_deref().map(str::to_owned),
    });
    Ok(Json(JobMessages {
        messages: messages.collect(),
        next_cursor: items.get(limit).map(|next| next.position.to_string()),
    }))
}
