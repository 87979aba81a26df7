use super::*;

const CLIENT: &str =
    "oauth = { token_url = 'https://idp/t', client_id = 'c', client_secret = 'hunter2' }";
const EXTERNAL: &str = "sasl_mechanism = 'external'\ntls = { cert_file = 'c', key_file = 'k' }";
const MSK: &str = "kafka+ssl://b-1.shop.abc.c2.kafka.eu-west-1.amazonaws.com:9098";

fn parse(url: &str, keys: &str) -> Result<Config> {
    parse_with(format!("[[broker]]\nurls = '{url}'\n{keys}").as_bytes(), &[])
}

fn rabbit(broker: &BrokerConfig) -> &RabbitConfig {
    let BrokerKind::RabbitMq(cluster) = &broker.kind else { panic!("not RabbitMQ") };
    cluster
}

fn sasl(config: Result<Config>) -> kafka::Sasl {
    let BrokerKind::Kafka(cluster) = &config.unwrap().brokers[0].kind else { panic!("not Kafka") };
    cluster.sasl.clone().unwrap()
}

#[test]
fn on_rabbitmq_a_token_is_used_wherever_no_other_login_is_given() {
    use LoginMethod::{Certificate, Password, Token};
    let manager = "management_user = 'm'\nmanagement_password = 'p'";
    for (url, keys, methods) in [
        ("amqp://a", [CLIENT, ""], [Token, Token]),
        ("amqp://u:p@a", [CLIENT, ""], [Password, Token]),
        ("amqp://a", [CLIENT, manager], [Token, Password]),
        ("amqps://a", [CLIENT, EXTERNAL], [Certificate, Token]),
        ("amqps://u:p@a", [EXTERNAL, ""], [Certificate, Password]),
    ] {
        let keys = format!("stream_urls = 'rabbitmq-stream+tls://a'\n{}", keys.join("\n"));
        let config = parse(url, &keys).unwrap();
        let cluster = rabbit(&config.brokers[0]);
        let logins = [&cluster.nodes[0].login, &cluster.management[0].1];
        assert_eq!(logins.map(|it| it.get().method), methods, "{url} {keys}");
        assert_eq!(cluster.streams[0].login, cluster.nodes[0].login);
    }
}

#[test]
fn a_providers_host_name_sets_its_defaults() {
    let config = parse("amqps://u:p@fast-cat.rmq.cloudamqp.com/v", "").unwrap();
    let url = &rabbit(&config.brokers[0]).management[0].0;
    assert_eq!(url.as_str(), "https://fast-cat.rmq.cloudamqp.com/");
    let confluent = sasl(parse("kafka+ssl://k:s@pkc-1.eu-west-1.aws.confluent.cloud", ""));
    assert_eq!(confluent.mechanism, Mechanism::Plain);
    for url in [MSK, "kafka+ssl://boot-a.c1.kafka-serverless.eu-west-1.amazonaws.com:9098"] {
        let source = sasl(parse(url, "sasl_mechanism = 'aws-msk-iam'")).tokens.unwrap().get();
        assert_eq!(*source, TokenSource::MskIam { region: "eu-west-1".into() });
    }
}

#[test]
fn variables_give_a_token_source_and_virtual_hosts() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("secret");
    std::fs::write(&path, "first\n").unwrap();
    let variables = [
        ("BROKERSCOPE_BROKER_VHOSTS", "/, shop"),
        ("BROKERSCOPE_BROKER_OAUTH_CLIENT_SECRET_FILE", path.to_str().unwrap()),
    ];
    let text = format!("[[broker]]\nurls = 'amqp://a'\n{CLIENT}");
    let brokers = parse_with(text.as_bytes(), &variables).unwrap().brokers;
    let names = Vec::from_iter(brokers.iter().map(|it| (&*it.name, &*rabbit(it).vhost)));
    assert_eq!(names, [("main", "/"), ("main.shop", "shop")]);

    let source = rabbit(&brokers[1]).tokens.as_ref().unwrap().get();
    let TokenSource::Endpoint(client) = &*source else { panic!("{source:?}") };
    assert_eq!(client.current_secret().expose(), "first");
    std::fs::write(&path, "\u{feff}second\r\n").unwrap();
    assert_eq!(client.current_secret().expose(), "second");
}

#[test]
fn a_login_that_cannot_work_is_refused_with_its_remedy() {
    let iam = "sasl_mechanism = 'AWS_MSK_IAM'";
    for (url, keys, remedy) in [
        ("tcp://a", CLIENT, "only RabbitMQ and Kafka"),
        ("kafka://u:hunter2@a", CLIENT, "takes no user or password"),
        ("kafka://a", "sasl_mechanism = 'oauthbearer'", "set `oauth.token_url`"),
        ("kafka://a", "sasl_mechanism = 'GSSAPI'", "Kerberos is not supported"),
        ("kafka://a", "oauth.token_url = 'https://c:hunter2@idp'", "not in the URL"),
        ("kafka://a", "oauth = { token_url = 'https://idp', client_id = 'c' }", "set either"),
        ("kafka://a", "oauth = { token_file = 't', scope = 's' }", "only `token_url`"),
        ("kafka://a", "oauth = { token_file = 't', extensions = 'hunter2' }", "name=value"),
        ("kafka://a", iam, "only over TLS"),
        ("kafka+ssl://a", iam, "aws_region: the cluster's region is not known"),
        ("amqps://a", "sasl_mechanism = 'EXTERNAL'", "set `tls.cert_file`"),
        ("amqps://a", EXTERNAL, "also set `management_user`"),
        ("amqp://u:hunter2@a", EXTERNAL, "only over TLS"),
        ("amqp://a/x", "vhosts = 'y'", "leave its path out"),
        ("amqp://a", "vhosts = 'team-*'", "not patterns"),
        ("amqp://a", "vhosts = ['x', 'x']", "list each of `vhosts` once"),
    ] {
        let message = format!("{:#}", parse(url, keys).unwrap_err());
        assert!(message.contains(remedy) && !message.contains("hunter2"), "{keys}: {message}");
    }
}
