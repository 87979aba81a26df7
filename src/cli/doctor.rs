//! `brokerscope doctor`

use anyhow::Context;
use serde::Serialize;

use super::{arguments, progress, text};
use crate::app;
use crate::brokers::checks::{Check, DoctorReport, Grade};
use crate::brokers::{self, wire};
use crate::config::{BrokerConfig, Config, Overrides};
use crate::model::Name;
use crate::model::explain::plural::{agreeing, counted};
use crate::model::flow::Capture;
use crate::model::text::printable;

#[derive(Serialize)]
struct Report {
    brokers: Vec<BrokerReport>,
}

#[derive(Serialize)]
struct BrokerReport {
    name: Name,
    kind: String,
    capture: Capture,
    /// The permissions that the capture mode needs, in the broker's own syntax.
    permissions: String,
    /// Empty when offline.
    nodes: Vec<DoctorReport>,
    /// One check for each `[[convention]]` that applies to the broker.
    conventions: Vec<Check>,
}

pub async fn run_checks(options: arguments::Doctor) -> anyhow::Result<()> {
    let config = Config::load(&Overrides { capture: options.capture, ..options.target.into() })?;
    let mut report = Report { brokers: Vec::new() };
    let mut paragraphs = Vec::new();
    let is_wanted = config.brokers.iter().any(|broker| broker.capture == Capture::Wire);
    let capability = match is_wanted.then(|| wire::open_sockets(1)) {
        Some(Err(error)) => Check::failed("wire", &error),
        _ => Check::ok("wire", "this program may read packets"),
    };
    for broker in &config.brokers {
        let name = broker.name.clone();
        let kind = broker.kind.to_string();
        let permissions = brokers::permissions(broker);
        let mut nodes = Vec::new();
        if options.offline {
            if broker.tls != Default::default() {
                broker.tls.client_config().context("tls")?;
            }
            paragraphs.push(format!(
                "{}\nIts user needs these permissions:\n{}",
                summary(broker),
                indented(2, &permissions)
            ));
        } else {
            let visit = app::visit(&config, broker, async |adapter| {
                let mut reports = adapter.run_checks().await;
                for (report, node) in reports.iter_mut().zip(adapter.nodes()) {
                    report.checks.extend(node.wire.as_ref().map(|_| capability.clone()));
                    // A node that is not reached has said so already.
                    if let Some(wire) = node.wire.filter(|_| report.version.is_some()) {
                        report.checks.extend(wire::checks(&*wire).await);
                    }
                }
                reports
            });
            nodes = progress::waiting("Checking the broker", visit).await?;
            paragraphs.push(summary(broker));
            paragraphs.extend(nodes.iter().map(render));
        }
        let conventions = brokers::checks::conventions(broker);
        if !conventions.is_empty() {
            paragraphs.push(render_checks("Conventions", &conventions));
        }
        report.brokers.push(BrokerReport {
            conventions,
            name,
            kind,
            capture: broker.capture,
            permissions,
            nodes,
        });
    }
    text::print(&if options.json {
        serde_json::to_string_pretty(&report)?
    } else {
        text::paragraphs(paragraphs)
    })?;

    let checks =
        report.brokers.iter().flat_map(|broker| &broker.nodes).flat_map(|node| &node.checks);
    let failed = checks.filter(|check| check.grade == Grade::Failed).count();
    anyhow::ensure!(
        failed == 0,
        "{failed} failed; each is shown with its remedy",
        failed = counted(failed, "check")
    );
    Ok(())
}

fn summary(broker: &BrokerConfig) -> String {
    let nodes: Vec<String> = broker.endpoints().iter().map(ToString::to_string).collect();
    let rules = broker.routes.get();
    let routes = match rules.declared.len() {
        0 => "routes are discovered".to_owned(),
        count => {
            let others = if rules.discover { " and others are discovered" } else { "" };
            format!("{count} declared{others}", count = agreeing(count, "route is", "routes are"))
        }
    };
    let capture = broker.capture.to_string().to_lowercase();
    printable(&format!(
        "Broker {} ({}) at {}: capture is {capture}, and {routes}.",
        broker.name,
        broker.kind,
        nodes.join(", ")
    ))
}

fn render(node: &DoctorReport) -> String {
    let version = node.version.as_ref().map(|version| format!(", version {version}"));
    render_checks(&format!("{}{}", node.node, version.unwrap_or_default()), &node.checks)
}

fn render_checks(heading: &str, checks: &[Check]) -> String {
    let mut lines = vec![heading.to_owned()];
    for Check { name, grade, message, remedy, lines: configuration } in checks {
        lines.push(indented(2, &format!("{grade:<8} {name}: {}", printable(message))));
        lines.extend(
            remedy.iter().map(|remedy| indented(11, &format!("Remedy: {}", printable(remedy)))),
        );
        lines.extend(configuration.iter().map(|configuration| indented(13, configuration)));
    }
    lines.join("\n")
}

fn indented(width: usize, text: &str) -> String {
    text.lines().map(|line| format!("{:width$}{line}", "")).collect::<Vec<_>>().join("\n")
}
