//! librdkafka's error codes, in words that name the cause and the remedy.

use rdkafka::error::RDKafkaErrorCode as Code;

use crate::brokers::BrokerError;
use crate::config::{KafkaConfig, Mechanism};
use crate::model::text::printable;

/// Explains why the cluster could not be reached, from the error that the client reported.
pub fn of_connection(cluster: &KafkaConfig, client_error: Option<(Code, String)>) -> BrokerError {
    let servers = cluster.bootstrap_servers();
    let (code, reason) = client_error.unwrap_or((Code::OperationTimedOut, "no answer".to_owned()));
    // The reason starts with the URL again, and ends with the time that the attempt took.
    let reason = reason.split_once("/bootstrap: ").map_or(&*reason, |(_, rest)| rest);
    let reason = printable(reason.split(" (after ").next().unwrap_or(reason)).replace("; ", ", ");
    match (code, &cluster.sasl) {
        (Code::Authentication, Some(sasl)) if reason.contains("handshake failed") => {
            let remedy = match sasl.mechanism {
                _ if reason.ends_with("mechanisms: GSSAPI") => "Kerberos is not supported, so give a listener that takes another login",
                Mechanism::MskIam => "give the cluster's IAM port, 9098 or 9198 for public access",
                Mechanism::OAuthBearer => "give a listener that takes OAUTHBEARER, or leave `oauth` out",
                _ => "set `sasl_mechanism` to one that it lists, or leave `user` out",
            };
            BrokerError::config(format!("{servers} does not take a login by {} ({reason})", sasl.mechanism)).with_remedy(remedy)
        }
        // The broker's own words are left out, as they may quote the token, and MSK's differ each time.
        (Code::Authentication, Some(sasl)) => {
            let (cause, remedy) = match sasl.mechanism {
                Mechanism::MskIam => ("it does not accept the AWS identity", "allow that identity kafka-cluster:Connect as `brokerscope doctor --offline` shows, and check `aws_region` and this machine's clock"),
                Mechanism::OAuthBearer => ("it does not accept the token", "check the token's issuer, audience and scope against the listener's, and `oauth.extensions`"),
                _ => ("wrong user name or password", "check `user`, `password` and `sasl_mechanism`"),
            };
            BrokerError::config(format!("{servers} refused the login {}: {cause}", sasl.describe())).with_remedy(remedy)
        }
        (Code::SSL, _) if reason.contains("certificate verify failed") => {
            BrokerError::config(format!("the certificate of {servers} is not trusted: it is from an unknown CA, or for another host name")).with_remedy("set tls.ca_file to its CA's certificate, and use the name that it was made for")
        }
        _ if code == Code::SSL || is_about_tls(&reason) => BrokerError::transient(format!("TLS with {servers} failed ({reason})")).with_remedy("check that the port takes TLS, and whether it wants tls.cert_file"),
        _ => BrokerError::transient(format!("cannot reach {servers} ({reason})")).with_remedy(format!("check that Kafka runs there, and whether that listener needs {} or a login", if cluster.uses_tls() { "tls.cert_file" } else { "kafka+ssl://" })),
    }
}

/// A listener without TLS may garble the handshake or hang up on it, and the client words the two
/// cases differently. With TLS 1.3, the alert for a missing certificate follows the handshake.
fn is_about_tls(reason: &str) -> bool {
    reason.trim_start_matches("Disconnected: ").starts_with("SSL") || reason.contains("SSL alert")
}

/// `operation` is the ACL that the attempt needed.
pub fn of_topic(topic: &str, operation: &str, code: Code) -> BrokerError {
    let topic = printable(topic);
    match code {
        code if is_unauthorized(code) => BrokerError::config(format!("an ACL is missing: the user is not authorized to {operation} topic {topic}")).with_remedy(format!("grant it with kafka-acls.sh --add --allow-principal User:NAME --operation {operation} --topic {topic} from any machine, or in your provider's console or IAM policy")),
        Code::PolicyViolation => BrokerError::config(format!("Kafka does not delete records of {topic}, as it is compacted")).with_remedy("add `delete` to its cleanup.policy"),
        code if is_missing(code) => BrokerError::config(format!("topic {topic} does not exist")).with_remedy("check its spelling against `brokerscope queues`"),
        code => of_request(&format!("{} topic {topic}", operation.to_lowercase()), code),
    }
}

pub fn of_request(what: &str, code: Code) -> BrokerError {
    BrokerError::transient(format!("cannot {what}: {code}")).with_remedy(
        "check that the brokers run, and can be reached by the names that they advertise",
    )
}

pub fn is_unauthorized(code: Code) -> bool {
    matches!(code, Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed)
}

pub fn is_missing(code: Code) -> bool {
    matches!(code, Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::InvalidTopic)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_hang_up_is_blamed_on_tls_only_if_tls_was_spoken() {
        assert!(super::is_about_tls("Disconnected: SSL connection closed by peer"));
        assert!(!super::is_about_tls("Disconnected: connection closed by peer"));
    }
}
