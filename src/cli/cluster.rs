//! `brokerscope cluster`

use super::client::Client;
use super::text;
use crate::api::views::{Cluster, Member};
use crate::cli::agent_flags::AgentFlags;

pub async fn show(agent: AgentFlags) -> anyhow::Result<()> {
    let client = Client::new(agent)?;
    let cluster: Cluster = client.get(&["cluster"], &[]).await?;
    client.print(&cluster, |Cluster { members, notes }| {
        let is_alone = members.iter().all(|member| member.address.is_none());
        text::paragraphs([
            text::table(
                &["MEMBER", "ADDRESS", "LINK", ">SHARDS", "READS"],
                members.iter().map(row),
            ),
            if is_alone {
                "This agent is in no cluster; a [cluster] section joins it to others."
            } else {
                ""
            }
            .to_owned(),
            text::notes("", notes),
        ])
    })
}

fn row(member: &Member) -> Vec<String> {
    let link = match (member.is_self, member.is_linked) {
        (true, _) => "(this one)",
        (_, true) => "up",
        _ => "down",
    };
    let reads: Vec<String> =
        member.reads.iter().map(|it| format!("{}/{}", it.broker, it.node)).collect();
    vec![
        member.name.clone(),
        text::or_none(member.address.as_ref()),
        link.to_owned(),
        member.shards.to_string(),
        text::or_none((!reads.is_empty()).then(|| reads.join(", "))),
    ]
}
