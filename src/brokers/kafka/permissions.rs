//! The rights that the agent needs, written for the tool that grants them on each kind of cluster.

use crate::config::{KafkaConfig, Mechanism};

#[derive(Clone, Copy)]
pub struct Right {
    operation: &'static str,
    /// `topic` or `group`.
    resource: &'static str,
    name: &'static str,
    /// The actions of MSK's IAM policies that stand for the operation.
    actions: &'static [&'static str],
}

const fn on_topic(
    operation: &'static str,
    name: &'static str,
    actions: &'static [&'static str],
) -> Right {
    Right { operation, resource: "topic", name, actions }
}

pub const READ_TOPICS: Right = on_topic("Read", "*", &["DescribeTopic", "ReadData"]);
pub const DESCRIBE_GROUPS: Right =
    Right { operation: "Describe", resource: "group", name: "*", actions: &["DescribeGroup"] };
const WRITE: Right = on_topic("Write", "TARGET", &["WriteData"]);
const DESCRIBE_CONFIGS: Right =
    on_topic("DescribeConfigs", "TARGET", &["DescribeTopicDynamicConfiguration"]);
const DELETE: Right = on_topic("Delete", "DEAD_LETTER_TOPIC", &["DeleteTopic"]);

enum Tool {
    KafkaAcls,
    ConfluentCli,
    IamPolicy,
}

fn tool(cluster: &KafkaConfig) -> Tool {
    match &cluster.sasl {
        Some(sasl) if sasl.mechanism == Mechanism::MskIam => Tool::IamPolicy,
        _ if cluster.nodes[0].endpoint.is_confluent_cloud() => Tool::ConfluentCli,
        _ => Tool::KafkaAcls,
    }
}

pub fn grant(cluster: &KafkaConfig, right: Right) -> String {
    let Right { operation, resource, name, actions } = right;
    let word = if name == "*" { "'*'" } else { name };
    match tool(cluster) {
        Tool::KafkaAcls => {
            let user = cluster.sasl.as_ref().and_then(|sasl| sasl.login.user());
            let user = user.unwrap_or("NAME".into()).replace('\'', r"'\''");
            format!(
                "kafka-acls.sh --add --allow-principal 'User:{user}' --operation {operation} --{resource} {word}"
            )
        }
        Tool::ConfluentCli => {
            let operation = operation.replace("Configs", "-configs").to_lowercase();
            format!(
                "confluent kafka acl create --allow --principal User:ID --operations {operation} --{resource} {word}"
            )
        }
        Tool::IamPolicy => statement(actions, &format!("{resource}/CLUSTER/*/{name}")),
    }
}

fn statement(actions: &[&str], resource: &str) -> String {
    let actions = Vec::from_iter(actions.iter().map(|action| format!("kafka-cluster:{action}")));
    let resource = format!("arn:aws:kafka:REGION:ACCOUNT:{resource}");
    format!(r#"{{"Effect": "Allow", "Action": {actions:?}, "Resource": "{resource}"}}"#)
}

pub fn for_cluster(cluster: &KafkaConfig) -> String {
    let start = match tool(cluster) {
        Tool::KafkaAcls => "# Run these on any machine, adding --bootstrap-server and an administrator's --command-config, or add the same ACLs in your provider's console.".to_owned(),
        Tool::ConfluentCli => "# Run these with the ID of the agent's service account or identity pool, or add the same ACLs in Confluent's console.".to_owned(),
        Tool::IamPolicy => format!(
            "# Add these statements to the IAM policy of the agent's role. The first is to connect.\n{}",
            statement(&["Connect", "DescribeCluster", "WriteDataIdempotently"], "cluster/CLUSTER/*")
        ),
    };
    [
        &start,
        "# To trace. The request, reply and dead-letter topics may be named instead of '*'.",
        &grant(cluster, READ_TOPICS),
        "# To show lag and stalled groups.",
        &grant(cluster, DESCRIBE_GROUPS),
        "# To replay, move and send. A compacted target needs Read too.",
        &grant(cluster, WRITE),
        &grant(cluster, DESCRIBE_CONFIGS),
        "# To purge. This also allows deleting the topic.",
        &grant(cluster, DELETE),
    ]
    .join("\n")
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    fn lines(url: &str, keys: &str) -> Vec<String> {
        let config = Config::from_text(&format!("[[broker]]\nurls = 'kafka+ssl://{url}'\n{keys}"));
        let text = crate::brokers::permissions(&config.brokers[0]);
        text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    }

    #[test]
    fn each_kind_of_cluster_gets_its_rights_in_the_words_of_its_own_tool() {
        assert!(lines("u:p@a", "")[0].ends_with("'User:u' --operation Read --topic '*'"));
        let confluent = lines("u:p@pkc-1.aws.confluent.cloud", "");
        assert!(confluent[3].ends_with("--operations describe-configs --topic TARGET"));
        let policy = lines("a", "sasl_mechanism = 'AWS_MSK_IAM'\naws_region = 'eu-west-1'");
        let policy: serde_json::Value = format!("[{}]", policy.join(",")).parse().unwrap();
        assert_eq!(policy[0]["Action"][0], "kafka-cluster:Connect");
        assert_eq!(policy[1]["Resource"], "arn:aws:kafka:REGION:ACCOUNT:topic/CLUSTER/*/*");
    }
}
