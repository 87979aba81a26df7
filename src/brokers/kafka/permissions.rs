//! The ACLs that the agent needs.

use crate::config::KafkaConfig;

pub const READ_TOPICS: &str = "Read --topic '*'";
pub const DESCRIBE_GROUPS: &str = "Describe --group '*'";

pub fn grant(cluster: &KafkaConfig, operation: &str) -> String {
    let user =
        cluster.sasl.as_ref().map_or("NAME".into(), |sasl| sasl.user()).replace('\'', r"'\''");
    format!("kafka-acls.sh --add --allow-principal 'User:{user}' --operation {operation}")
}

pub fn for_cluster(cluster: &KafkaConfig) -> String {
    [
        "# To trace. The request, reply and dead-letter topics may be named instead of '*'.",
        &grant(cluster, READ_TOPICS),
        "# To show lag and stalled groups.",
        &grant(cluster, DESCRIBE_GROUPS),
        "# To replay, move and send. A compacted target needs Read too.",
        &grant(cluster, "Write --topic TARGET"),
        &grant(cluster, "DescribeConfigs --topic TARGET"),
        "# To purge.",
        &grant(cluster, "Delete --topic DEAD_LETTER_TOPIC"),
    ]
    .join("\n")
}
