//! librdkafka's error codes, in words that name the cause and the remedy.

use rdkafka::error::RDKafkaErrorCode as Code;

use crate::brokers::BrokerError;
use crate::config::KafkaConfig;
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
            BrokerError::config(format!("{servers} does not take a login by {} ({reason})", sasl.mechanism)).with_remedy("set `sasl_mechanism` to one that it lists, or leave `user` out")
        }
        (Code::Authentication, Some(sasl)) => BrokerError::config(format!("{servers} refused the login of {:?} by {}: wrong user name or password", sasl.user(), sasl.mechanism)).with_remedy("check `user`, `password` and `sasl_mechanism`"),
        (Code::SSL, _) if reason.contains("certificate verify failed") => {
            BrokerError::config(format!("the certificate of {servers} is not trusted: it is from an unknown CA, or for another host name")).with_remedy("set tls.ca_file to its CA's certificate, and use the name that it was made for")
        }
        _ if code == Code::SSL || is_about_tls(&reason) => BrokerError::transient(format!("TLS with {servers} failed ({reason})")).with_remedy("check that the port takes TLS, and whether it wants tls.cert_file"),
        _ => BrokerError::transient(format!("cannot reach {servers} ({reason})")).with_remedy("check that Kafka runs there, and whether that listener needs kafka+ssl:// or a login"),
    }
}

/// A listener without TLS may garble the handshake or hang up on it, and the client words the two
/// cases differently.
fn is_about_tls(reason: &str) -> bool {
    reason.trim_start_matches("Disconnected: ").starts_with("SSL")
}

/// `operation` is the ACL that the attempt needed.
pub fn of_topic(topic: &str, operation: &str, code: Code) -> BrokerError {
    let topic = printable(topic);
    match code {
        code if is_unauthorized(code) => BrokerError::config(format!("an ACL is missing: the user is not authorized to {operation} topic {topic}")).with_remedy(format!("grant it with kafka-acls.sh --add --allow-principal User:NAME --operation {operation} --topic {topic}")),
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
