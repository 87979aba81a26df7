//! The audit log.

use axum::Json;
use serde::Deserialize;
use utoipa::IntoParams;

use super::access::Admin;
use super::problem::Query;
use super::{Agent, Answer, Problem, Shared, flows, views};
use crate::repair::entry;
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
    let (entries, partial_result) = agent.queries.audit(limit).await?;
    let entries = entries.into_iter().map(
        |AuditEntry { at, actor, action, broker, subject, detail, job }| views::AuditEntry {
            at: at.to_iso(),
            actor,
            action,
            broker,
            subject,
            detail,
            job,
        },
    );
    Ok(Json(views::Audit { entries: entries.collect(), partial_result }))
}

pub async fn record(
    agent: &Agent,
    admin: &Admin,
    action: &str,
    broker: &str,
    subject: &str,
    detail: Option<String>,
) -> Result<(), Problem> {
    Ok(agent
        .jobs
        .audit(entry(&admin.0, action, broker, subject, detail.unwrap_or_default()))
        .await?)
}
