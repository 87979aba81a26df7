//! Where the credentials for MSK come from. No broker here checks IAM, so each case ends when the
//! testbed's Kafka refuses the signed token. `src/brokers/tokens/msk.rs` checks the signature.

use std::sync::{Arc, Mutex};

use serde_json::json;

use super::server::{Request, serve};
use crate::support::agent::brokerscope;
use crate::support::kafka::Kafka;
use crate::support::scratch_folder;

const SECRET: &str = "aws-s3cret";
const EXPIRY: &str = "2100-01-01T00:00:00Z";

/// Stands for STS, the container agent and the instance metadata service. Returns which of them
/// the request was for, if it asked for credentials in the right way.
fn answer(request: &Request) -> (Option<&'static str>, &'static str, String) {
    let has = |name: &str, value: &str| request.headers.get(name).is_some_and(|it| it == value);
    let says = |name: &str, value: &str| request.form.get(name).is_some_and(|it| it == value);
    let credentials = json!({"Code": "Success", "AccessKeyId": "AKID", "SecretAccessKey": SECRET, "Token": "t", "Expiration": EXPIRY});
    let has_session = has("x-aws-ec2-metadata-token", "session");
    match request.line.as_str() {
        "POST /" if says("WebIdentityToken", "pod") && says("RoleSessionName", "brokerscope") => {
            let body = format!(
                "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
                 <AccessKeyId>AKID</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
                 <SessionToken>t</SessionToken><Expiration>{EXPIRY}</Expiration>\
                 </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
            );
            (Some("sts"), "200 OK", body)
        }
        "GET /container" if has("authorization", "pod") => {
            (Some("container"), "200 OK", credentials.to_string())
        }
        "PUT /latest/api/token" => {
            (None, "200 OK\r\nx-aws-ec2-metadata-token-ttl-seconds: 600", "session".into())
        }
        "GET /latest/meta-data/iam/security-credentials/" if has_session => {
            (None, "200 OK", "role".into())
        }
        "GET /latest/meta-data/iam/security-credentials/role" if has_session => {
            (Some("instance"), "200 OK", credentials.to_string())
        }
        _ => (None, "404 Not Found", String::new()),
    }
}

/// Runs `doctor`. Returns what it printed, and which services gave it credentials.
fn doctor(variables: &[(&str, &str)]) -> (String, Vec<&'static str>) {
    let (kafka, folder) = (Kafka::shared(), scratch_folder());
    let asked = Arc::new(Mutex::new(Vec::new()));
    let shared = asked.clone();
    let aws = serve(move |request| {
        let (service, status, body) = answer(&request);
        shared.lock().unwrap().extend(service);
        (status, body)
    });
    std::fs::write(folder.path().join("token"), "pod").unwrap();
    let profile = format!("[ops]\naws_access_key_id = AKID\naws_secret_access_key = {SECRET}");
    std::fs::write(folder.path().join("credentials"), profile).unwrap();
    let url = format!("kafka+ssl://localhost:{}", kafka.sasl_ssl_port(1));
    let output = brokerscope()
        .args(["doctor", "--broker", &url])
        .env("BROKERSCOPE_BROKER_SASL_MECHANISM", "AWS_MSK_IAM")
        .env("BROKERSCOPE_BROKER_AWS_REGION", "eu-west-1")
        .env("BROKERSCOPE_BROKER_TLS_CA_FILE", kafka.nodes.ca())
        .env("AWS_EC2_METADATA_DISABLED", "true")
        // Every request, whatever it is meant for, goes to the test's own server.
        .envs(
            ["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_ENDPOINT_URL", "HTTPS_PROXY"]
                .map(|it| (it, &aws)),
        )
        .envs(variables.iter().map(|(name, value)| (name, value.replace("{aws}", &aws))))
        .current_dir(&folder)
        .output()
        .unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!printed.contains(SECRET), "{printed}");
    (printed, asked.lock().unwrap().clone())
}

#[test]
fn credentials_are_found_where_eks_ecs_and_ec2_put_them() {
    let role = "arn:aws:iam::123456789012:role/agent";
    let cases: [(&[_], &[_]); 5] = [
        (&[("AWS_ACCESS_KEY_ID", "AKID"), ("AWS_SECRET_ACCESS_KEY", SECRET)], &[]),
        (&[("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_PROFILE", "ops")], &[]),
        (&[("AWS_WEB_IDENTITY_TOKEN_FILE", "token"), ("AWS_ROLE_ARN", role)], &["sts"]),
        (
            &[
                ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "{aws}/container"),
                ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token"),
            ],
            &["container"],
        ),
        (&[("AWS_EC2_METADATA_DISABLED", "false")], &["instance"]),
    ];
    std::thread::scope(|scope| {
        for (variables, services) in cases {
            scope.spawn(move || {
                let (printed, asked) = doctor(variables);
                assert!(printed.contains("refused the login by AWS_MSK_IAM"), "{printed}");
                assert_eq!(asked, services);
            });
        }
    });
}

#[test]
fn missing_credentials_are_named() {
    let (printed, _) = doctor(&[]);
    assert!(printed.contains("no AWS credentials were found"), "{printed}");
}
