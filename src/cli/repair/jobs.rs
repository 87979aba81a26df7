//! `brokerscope jobs`, and the steps that every repair command shares: preview, confirm and follow.

use std::io::IsTerminal;

use anyhow::{Result, bail};

use super::arguments::{self, Confirmation, JobCommand, JobName};
use super::{connect, download};
use crate::api::repair_views::{Job, JobMessages, Jobs, Start};
use crate::cli::client::Client;
use crate::cli::progress::{self, POLL};
use crate::cli::text;
use crate::model::explain::plural::counted;
use crate::model::repair::{Action, JobState, REPLAYED, STALE, Select};
use crate::model::text::{printable, printable_lines};
use crate::repair::Request;

const MESSAGES_LISTED: usize = 20;

pub async fn execute(options: arguments::Jobs) -> Result<()> {
    match options.command {
        None => {
            let client = Client::new(options.agent)?;
            let (state, queue, limit, cursor) =
                (&options.state, &options.queue, &options.limit, &options.cursor);
            let parameters =
                [("state", state), ("queue", queue), ("limit", limit), ("cursor", cursor)];
            let is_filtered = state.is_some() || queue.is_some() || cursor.is_some();
            client.print(&client.get(&["jobs"], &parameters).await?, |jobs| {
                render_list(jobs, is_filtered)
            })
        }
        Some(JobCommand::Show(JobName { id, agent })) => show(&Client::new(agent)?, &id).await,
        Some(JobCommand::Cancel(JobName { id, agent })) => {
            let client = Client::new(agent)?;
            client.print(&client.post(&["jobs", &id, "cancel"], &[], &()).await?, outcome)
        }
        Some(JobCommand::Archive { job: JobName { id, agent }, output }) => {
            download::archive(&Client::new(agent)?, &id, output.as_deref()).await
        }
        Some(JobCommand::Undo { job: JobName { id, agent }, dry_run, confirmation }) => {
            let client = Client::new(agent)?;
            let undo: Job = client.post(&["jobs", &id, "undo"], &[], &Start::default()).await?;
            if undo.state == JobState::Done {
                bail!("job {id} has been undone already, by job {}", undo.id);
            }
            run_preview(&client, undo, dry_run, confirmation).await
        }
        Some(JobCommand::Start { job: JobName { id, agent }, confirmation }) => {
            let client = Client::new(agent)?;
            confirm_and_run(&client, client.get(&["jobs", &id], &[]).await?, confirmation).await
        }
    }
}

pub async fn plan_and_run(
    action: Action,
    target: Option<String>,
    options: arguments::Job,
) -> Result<()> {
    let arguments::Job { queue, ids, selection, limit, run } = options;
    let (client, broker) = connect(run.place).await?;
    let select = Select {
        ids: ids.map(|ids| ids.into_iter().map(Into::into).collect()),
        limit,
        include_stale: run.include_stale,
        force: run.force,
        ..selection.into()
    };
    let request = Request { target, ..Request::new(action, Some(broker), queue, select) };
    preview_and_run(&client, request, run.dry_run, run.confirmation).await
}

pub async fn preview_and_run(
    client: &Client,
    request: Request,
    dry_run: bool,
    confirmation: Confirmation,
) -> Result<()> {
    let request = Request { rate: confirmation.rate, ..request };
    let parameters = [("dryRun", &Some("true".to_owned()))];
    let planning = client.post(&["jobs"], &parameters, &request);
    let broker = request.broker.as_deref().unwrap_or_default();
    let job = client.scanning(broker, &request.queue, planning).await?;
    run_preview(client, job, dry_run, confirmation).await
}

async fn run_preview(
    client: &Client,
    job: Job,
    dry_run: bool,
    confirmation: Confirmation,
) -> Result<()> {
    if dry_run || job.plan.count == 0 {
        let next = |job: &Job| {
            (job.plan.count > 0).then(|| {
                format!(
                    "Nothing was changed. `brokerscope jobs start {}` runs it on just these.",
                    job.id
                )
            })
        };
        return client
            .print(&job, |job| text::paragraphs([preview(job)].into_iter().chain(next(job))));
    }
    confirm_and_run(client, job, confirmation).await
}

async fn confirm_and_run(client: &Client, job: Job, confirmation: Confirmation) -> Result<()> {
    if !client.wants_json() {
        text::print(&preview(&job))?;
    }
    let confirm = match confirmation.confirm {
        Some(name) => name,
        None if std::io::stdin().is_terminal() => {
            eprint!("\nType the queue's name to go ahead: ");
            let mut line = String::new();
            std::io::stdin().read_line(&mut line)?;
            line.trim_end_matches(['\r', '\n']).to_owned()
        }
        None => bail!(
            "nothing was changed; add --confirm with the queue's name to act, or --dry-run for a preview"
        ),
    };

    let start = Start { confirm, override_cap: confirmation.override_cap, rate: confirmation.rate };
    let mut job: Job = client.post(&["jobs", &job.id, "start"], &[], &start).await?;
    if !confirmation.detach {
        job = follow(client, job).await?;
    }
    client.print(&job, |job| format!("\n{}", outcome(job)))?;
    match job.state {
        JobState::Done | JobState::Running => Ok(()),
        state if left(&job) + job.in_doubt == 0 => bail!("the job is {state}"),
        state => bail!("the job is {state}; `brokerscope jobs resume {}` carries on", job.id),
    }
}

/// Shows progress until the job ends. Ctrl-C cancels the job.
async fn follow(client: &Client, mut job: Job) -> Result<Job> {
    let bar = progress::bar(job.plan.count, "{pos}/{len}, {eta} left. Ctrl-C cancels");
    let mut interrupted = std::pin::pin!(tokio::signal::ctrl_c());
    let mut is_cancelled = false;
    while job.state == JobState::Running {
        bar.set_position(job.done + job.skipped + job.in_doubt);
        let id = job.id;
        job = tokio::select! {
            _ = &mut interrupted, if !is_cancelled => {
                is_cancelled = true;
                client.post(&["jobs", &id, "cancel"], &[], &()).await?
            }
            () = tokio::time::sleep(POLL) => client.get(&["jobs", &id], &[]).await?,
        };
    }
    Ok(job)
}

async fn show(client: &Client, id: &str) -> Result<()> {
    let job: Job = client.get(&["jobs", id], &[]).await?;
    let mut rows = Vec::new();
    for state in ["IN_DOUBT", "SKIPPED"] {
        let parameters =
            [("state", &Some(state.to_owned())), ("limit", &Some(MESSAGES_LISTED.to_string()))];
        let page: JobMessages = client.get(&["jobs", id, "messages"], &parameters).await?;
        rows.extend(
            page.messages
                .into_iter()
                .map(|it| vec![it.id, it.node, state.to_owned(), text::or_none(it.reason)]),
        );
    }
    let rest = (job.skipped + job.in_doubt).saturating_sub(rows.len() as u64);
    let more = (rest > 0).then(|| {
        format!("and {rest} more, in GET /api/v1/jobs/{id}/messages and the view job_messages")
    });
    let table =
        (!rows.is_empty()).then(|| text::table(&["MESSAGE", "NODE", "STATE", "REASON"], rows));
    let summary = if job.state == JobState::Planned {
        preview(&job)
    } else {
        format!("{}\n{}", headline(&job), outcome(&job))
    };
    client.print(&job, |_| text::paragraphs([summary].into_iter().chain(table).chain(more)))
}

fn headline(Job { id, plan, .. }: &Job) -> String {
    let at_least = if plan.exact { "" } else { " (more may match)" };
    let target = plan.target.as_ref().map(|target| format!(" to {target}"));
    printable(&format!(
        "Job {id}: {}{} {}{at_least} of {} on {}{}.",
        if plan.edited { "edit and " } else { "" },
        plan.action,
        counted(plan.count, "message"),
        plan.queue,
        plan.broker,
        target.unwrap_or_default()
    ))
}

fn details(job: &Job) -> impl Iterator<Item = String> {
    let reasons = job.reasons.iter().map(|it| {
        let remedy = match it.reason.as_str() {
            STALE => "; --include-stale replays it anyway",
            REPLAYED => "; --force sends it again",
            _ => "",
        };
        format!("{} {}: {}{remedy}", it.count, it.state, it.reason)
    });
    let id = &job.id;
    let archive = job.plan.archive.iter().map(|path| format!("Archive: {path}"));
    let undo =
        job.undoable.then(|| format!("`brokerscope jobs undo {id}` puts the messages back."));
    let undone = job.plan.undone_by.iter().map(|undo| format!("Undone by job {undo}."));
    reasons.chain(archive).chain(undo).chain(undone).map(|line| format!("  {}", printable(&line)))
}

fn preview(job: &Job) -> String {
    let group =
        job.plan.group_description.iter().map(|group| format!("  Group: {}", printable(group)));
    let warnings = job.plan.warnings.iter().map(|warning| {
        let flag = if warning.contains("safety.bulk_cap") { ", with --override-cap" } else { "" };
        format!("  Note: {}{flag}", printable(warning))
    });
    let lines: Vec<_> =
        [headline(job)].into_iter().chain(group).chain(details(job)).chain(warnings).collect();
    text::paragraphs([lines.join("\n")].into_iter().chain(job.diff.as_deref().map(printable_lines)))
}

fn left(job: &Job) -> u64 {
    job.plan.count.saturating_sub(job.done + job.skipped + job.in_doubt)
}

fn outcome(job: &Job) -> String {
    let Job { state, done, skipped, in_doubt, .. } = job;
    let died_again = match job.died_again {
        0 => String::new(),
        count => format!(" {count} died again."),
    };
    let counts = format!(
        "{state}: {done} done, {skipped} skipped, {in_doubt} in doubt, {} left.{died_again}",
        left(job)
    );
    let message = job.message.iter().map(|message| format!("  {}", printable(message)));
    [counts].into_iter().chain(message).chain(details(job)).collect::<Vec<_>>().join("\n")
}

fn render_list(Jobs { jobs, next_cursor, .. }: &Jobs, is_filtered: bool) -> String {
    if jobs.is_empty() {
        return if is_filtered { "No job matches." } else { "No job has been planned." }.to_owned();
    }
    let rows = jobs.iter().map(|job| {
        let mut row = vec![
            text::time(&job.created_at),
            job.id.clone(),
            match &job.plan {
                plan if plan.edited => format!("{} (edited)", plan.action),
                plan if plan.undone_by.is_some() => format!("{} (undone)", plan.action),
                plan => plan.action.to_string(),
            },
            job.plan.queue.clone(),
            job.state.to_string(),
        ];
        row.extend(
            [job.plan.count, job.done, job.skipped, job.in_doubt].map(|count| count.to_string()),
        );
        row
    });
    let table = text::table(
        &[
            "PLANNED",
            "JOB",
            "ACTION",
            "QUEUE",
            "STATE",
            ">MESSAGES",
            ">DONE",
            ">SKIPPED",
            ">IN DOUBT",
        ],
        rows,
    );
    let more =
        next_cursor.iter().map(|cursor| format!("For more, add --cursor {}", printable(cursor)));
    text::paragraphs([table].into_iter().chain(more))
}
