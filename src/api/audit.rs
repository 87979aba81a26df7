//! The audit log.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use super::access::Admin;
use super::problem::Query;
use super::{Agent, Answer, Problem, Shared, flows, views};
use crate::clock;
use crate::store::AuditEntry;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// From 1 to 10,000. The default is 100.
    limit: Option<u32>,
}

/// What was done to a broker and by whom, newest first.
#[utoipa::path(get, path = "/api/v1/audit", operation_id = "audit", params(Page), responses((status = 200, body = views::Audit)))]
pub async fn list(agent: Shared, Query(page): Query<Page>) -> Answer<views::Audit> {
    let limit = flows::limit(page.limit)?;
    let entries = agent.read(move |reader| reader.audit(limit)).await?.into_iter();
    let entries = entries.map(|AuditEntry { at, actor, action, broker, subject, detail }| {
        views::AuditEntry { at: at.to_iso(), actor, action, broker, subject, detail }
    });
    Ok(Json(views::Audit { entries: entries.collect() }))
}

pub async fn record(
    agent: &Agent,
    admin: &Admin,
    action: &str,
    broker: &str,
    subject: &str,
    detail: Option<String>,
) -> Result<(), Problem> {
    let [actor, action, broker, subject] = [&admin.0, action, broker, subject].map(str::to_owned);
    let entry = AuditEntry { at: clock::now(), actor, action, broker, subject, detail };
    let database = agent.database.clone();
    let recorded = tokio::task::spawn_blocking(move || entry.record(&database)).await;
    recorded
        .map_err(|error| error.to_string())
        .and_then(|it| it.map_err(|error| error.to_string()))
        .map_err(|cause| {
            let detail =
                format!("cannot write the audit log: {cause}; check the disk's free space");
            Problem::new(StatusCode::INTERNAL_SERVER_ERROR, detail)
        })
}
