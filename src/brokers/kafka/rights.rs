//! The ACLs that the agent needs.

use crate::config::KafkaConfig;

pub fn for_cluster(cluster: &KafkaConfig) -> String {
    let user = cluster.sasl.as_ref().map_or("NAME", |sasl| &sasl.user).replace('\'', r"'\''");
    let grant = format!("kafka-acls.sh --add --allow-principal 'User:{user}'");
    [
        "# To trace. The request, reply and dead-letter topics may be named instead of '*'.",
        &format!("{grant} --operation Read --topic '*'"),
        "# To show lag and stalled groups.",
        &format!("{grant} --operation Describe --group '*'"),
        "# To replay and send, and to purge.",
        &format!("{grant} --operation Write --topic TARGET"),
        &format!("{grant} --operation Delete --topic DEAD_LETTER_TOPIC"),
    ]
    .join("\n")
}
