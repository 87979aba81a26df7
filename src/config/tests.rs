mod logins;

use super::*;

const MINIMAL: &str = "[[broker]]\nurls = [\"tcp://host\"]\n";
const FULL: &str = include_str!("../../config/full.toml");

fn parse_with(text: &[u8], variables: &[(&str, &str)]) -> Result<Config> {
    let environment = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    Sources { bytes: text.into(), name: None, environment: environment.collect() }
        .resolve(&Overrides::default())
}

fn parse(text: &str) -> Result<Config> {
    parse_with(text.as_bytes(), &[("BROKER_PASSWORD", "s3cret")])
}

fn from_flag(url: &str) -> Result<Vec<NodeConfig>> {
    let overrides = Overrides { broker_urls: vec![url.into()], ..Overrides::default() };
    Ok(Sources::default().resolve(&overrides)?.brokers.remove(0).nodes)
}

#[test]
fn the_examples_load() {
    let full = parse(FULL).unwrap();
    assert_eq!(full.agent.retention, TimeDelta::seconds(7 * 86_400));
    assert_eq!(full.agent.max_database_size, 1 << 30);
    assert_eq!(full.otlp.unwrap().url.as_str(), "http://localhost:4318/v1/traces");
    assert_eq!(full.brokers[0].nodes[0].login.get().password, Some(Secret::new("s3cret")));
    assert_eq!(full.brokers[0].routes.get().declared[0].deadline, Some(TimeDelta::seconds(30)));
    assert_eq!(
        parse(include_str!("../../config/rabbitmq.toml")).unwrap().brokers[0].kind.to_string(),
        "rabbitmq"
    );
    let variables = [("BROKER_PASSWORD", "a"), ("CLUSTER_SECRET", "b")];
    assert!(
        parse_with(include_bytes!("../../config/cluster.toml"), &variables)
            .unwrap()
            .cluster
            .is_some()
    );
    assert!(
        parse(include_str!("../../config/minimal.toml")).unwrap().brokers[0]
            .routes
            .get()
            .discovers()
    );
}

#[test]
fn a_file_saved_on_windows_reads_like_any_other() {
    let windows = format!("\u{feff}{}", FULL.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), &utf16] {
        assert_eq!(
            parse_with(bytes, &[("BROKER_PASSWORD", "s3cret")]).unwrap(),
            parse(FULL).unwrap()
        );
    }
}

#[test]
fn bad_input_gets_one_line_with_the_cause_and_the_remedy_and_no_secret() {
    let cases = [
        (
            "sampel_interval = \"1s\"",
            "broker[0].sampel_interval: unknown key; did you mean `sample_interval`?",
        ),
        ("colour = 1", "unknown key; the keys here are name, kind, urls"),
        (
            "sample_interval = \"soon\"",
            "broker[0].sample_interval: \"soon\" is not a duration: give a number and a unit",
        ),
        ("sample_interval = 5", "\"5\" is not a duration"),
        ("sample_interval = \"-1s\"", "must be above zero"),
        (
            "password = \"${NOPE}\"",
            "broker[0].password: the environment variable NOPE is not set: set it",
        ),
        ("password = \"hunter2${\"", "write `$${`"),
        ("password = hunter2", "line 3: "),
        ("password = 7654321", "broker[0].password: this must be text: put it in quotes"),
        ("password_file = \"C:\\users\\hunter2\"", "'single quotes'"),
        ("kind = \"pulsar\"", "broker[0].kind: \"pulsar\" is not supported"),
        ("lookback = '1h'", "only Kafka"),
        ("[[broker]]\nurls = 'kafka://a/orders'", "a Kafka URL has no path"),
        ("[[broker]]\nurls = ['kafka://a', 'kafka+ssl://b']", "write them alike"),
        ("[[broker]]\nurls = 'kafka://u@a'", "a `user` needs one"),
        ("[[broker]]\nurls = 'kafka://a'\nsasl_mechanism = 'plain'", "there is no login for it"),
        ("[[broker]]\nurls = 'kafka://u:hunter2@a'\nsasl_mechanism = 'GSSAPI'", "use one of SCRAM"),
        ("kind = \"rabbitmq\"", "broker[0].urls: tcp:// does not fit"),
        ("stream_urls = \"rabbitmq-stream://host\"", "only RabbitMQ has streams"),
        ("[[broker]]\nurls = ['amqp://a/x', 'amqp://b/y']", "different virtual hosts"),
        ("[[broker]]\nurls = 'amqp://u:hunter2/x'", "the port is not a number"),
        (
            "[[broker]]\nurls = 'amqp://a'\nstream_urls = 'amqp://a'",
            "write it as rabbitmq-stream://",
        ),
        ("tls = { ca_file = \"ca.pem\" }", "write them as ssl://"),
        ("[broker.route]\nrequest = \"a\"", "[[double brackets]]"),
        ("[[broker.route]]\ndeadline = \"1s\"", "broker[0].route[0]: the key `request` is missing"),
        ("[[broker]]\nurls = \"tcp://other\"", "two brokers are called \"main\""),
        (
            "[[broker]]\nname = \"b\"\nurls = \"tcp://admin:hunter2\"",
            "broker[1].urls: the port is not a number",
        ),
        ("[agent]\nlisten = \"0.0.0.0:7420\"", "needs a token"),
        ("[agent]\ntoken = \"\"", "not empty"),
        ("[agent]\nmax_database_size = \"big\"", "is not a size"),
        (
            "[otlp]\nendpoint = \"tempo\"\nprotocol = \"http/json\"",
            "use \"http/protobuf\" or \"grpc\"",
        ),
    ];
    for (addition, expected) in cases {
        let message = format!("{:#}", parse(&format!("{MINIMAL}{addition}\n")).unwrap_err());
        assert!(message.contains(expected), "{addition}: {message}");
        assert!(
            !message.contains(['\n'])
                && !message.contains("hunter2")
                && !message.contains("7654321"),
            "{message}"
        );
    }
}

#[test]
fn durations_read_as_people_type_them() {
    for (text, seconds) in
        [("10 s", 10), ("1h30m", 5_400), ("2 Minutes", 120), ("7D", 604_800), ("1.5m", 90)]
    {
        assert_eq!(
            crate::model::time_input::parse_duration(text),
            Ok(TimeDelta::seconds(seconds)),
            "{text}"
        );
    }
}

#[test]
fn variables_have_defaults_and_an_escape() {
    let config =
        parse(&format!("{MINIMAL}user = \"${{WHO:-guest}}\"\npassword = \"a$b$${{c}}\"")).unwrap();
    let expected = Login::new(Some("guest".into()), Some(Secret::new("a$b${c}"))).into();
    assert_eq!(config.brokers[0].nodes[0].login, expected);
}

#[test]
fn a_password_may_be_raw_or_percent_encoded() {
    for url in
        ["tcp://odd:p@ss:w/r,d?%$x@host:5445", "TCP://odd:p%40ss%3Aw%2Fr,d%3F%25%24x@host:5445/"]
    {
        let node = from_flag(url).unwrap().remove(0);
        assert_eq!(node.endpoint.to_string(), "host:5445");
        assert_eq!(node.login.get().password, Some(Secret::new("p@ss:w/r,d?%$x")));
    }
}

#[test]
fn a_jms_failover_list_is_one_node_each() {
    let nodes =
        from_flag("(tcp://a:1, tcp://[::1])?ha=true&sslEnabled=true&user=u&password=p@q").unwrap();
    let found: Vec<_> =
        nodes.iter().map(|node| (node.endpoint.to_string(), node.endpoint.uses_tls)).collect();
    assert_eq!(found, [("a:1".to_owned(), true), ("[::1]:61616".to_owned(), true)]);
    assert_eq!(nodes[1].login.get().password, Some(Secret::new("p@q")));
    assert!(
        format!("{:#}", from_flag("mqtt://host").unwrap_err())
            .starts_with("--broker: mqtt:// is not supported")
    );
}

#[test]
fn an_amqp_url_alone_describes_a_rabbitmq_cluster() {
    let cluster = |urls: &str| {
        let broker = parse(&format!("[[broker]]\nurls = {urls}")).unwrap().brokers.remove(0);
        assert_eq!((broker.nodes.len(), broker.tap_for), (1, Some(TimeDelta::minutes(10))));
        let BrokerKind::RabbitMq(cluster) = broker.kind else { panic!("not RabbitMQ") };
        cluster
    };
    for (path, vhost) in
        [("", "/"), ("/", "/"), ("//", "/"), ("/%2f", "/"), ("/a%2Fb?heartbeat=5", "a/b")]
    {
        assert_eq!(cluster(&format!("'amqp://u:p/w@host{path}'")).vhost, vhost);
    }
    let two = cluster("['amqps://[::1]', 'amqp://b']");
    let management: Vec<_> =
        two.management.iter().map(|(url, login)| (url.as_str(), login.user())).collect();
    let management: Vec<_> = management.iter().map(|(url, user)| (*url, user.as_deref())).collect();
    assert_eq!(
        management,
        [("https://[::1]:15671/", Some("guest")), ("http://b:15672/", Some("guest"))]
    );
    assert_eq!((two.nodes[0].endpoint.port, two.nodes[1].endpoint.port), (5671, 5672));
}

#[test]
fn kafka_servers_read_as_its_own_clients_list_them() {
    let cluster = |text: &str| {
        let BrokerKind::Kafka(cluster) = parse(text).unwrap().brokers.remove(0).kind else {
            panic!("not Kafka")
        };
        let login = cluster.sasl.as_ref().map(|it| {
            (it.mechanism, it.login.get().password.as_ref().unwrap().expose().to_owned())
        });
        (cluster.bootstrap_servers(), cluster.uses_tls(), login)
    };
    for urls in ["'a:9092, b,'", "['PLAINTEXT://a:9092', 'kafka://b']", "'kafka://a,kafka://b'"] {
        let found = cluster(&format!("[[broker]]\nkind = 'Kafka'\nurls = {urls}"));
        assert_eq!(found, ("a:9092,b:9092".into(), false, None), "{urls}");
    }
    assert_eq!(
        cluster("[[broker]]\nurls = 'SASL_SSL://u:p,@w@a:1,b:2'\nsasl_mechanism = 'scram_sha_256'"),
        ("a:1,b:2".into(), true, Some((Mechanism::ScramSha256, "p,@w".into())))
    );
    assert_eq!(
        cluster(include_str!("../../config/kafka.toml")).2,
        Some((Mechanism::ScramSha512, "s3cret".into()))
    );
}

#[test]
fn the_standard_otel_variables_work_and_the_file_wins() {
    let otlp = |text: &str, variables| {
        parse_with(format!("{MINIMAL}{text}").as_bytes(), variables).unwrap().otlp
    };
    assert_eq!(otlp("", &[]), None);
    let general = ("OTEL_EXPORTER_OTLP_ENDPOINT", "https://me:pw@tempo/otlp/");
    let variables = [general, ("OTEL_EXPORTER_OTLP_HEADERS", "X-Scope-OrgID=team%201")];
    let config = otlp("", &variables).unwrap();
    assert_eq!(config.url.as_str(), "https://tempo/otlp/v1/traces");
    let headers: Vec<_> =
        config.headers.iter().map(|(name, value)| (name.as_str(), value.expose())).collect();
    assert_eq!(headers, [("X-Scope-OrgID", "team 1"), ("authorization", "Basic bWU6cHc=")]);

    let specific = [general, ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://other/in")];
    assert_eq!(otlp("", &specific).unwrap().url.as_str(), "http://other/in");
    assert_eq!(
        otlp("[otlp]\nendpoint = \"tempo:4317\"", &specific).unwrap().protocol,
        OtlpProtocol::Grpc
    );
    assert_eq!(otlp("", &[general, ("OTEL_SDK_DISABLED", "TRUE")]), None);
}

#[test]
fn a_cluster_section_is_read_as_people_write_it() {
    let cluster =
        |keys: &str| parse(&format!("{MINIMAL}[cluster]\n{keys}")).map(|it| it.cluster.unwrap());
    let plain =
        cluster("secret = 'abc'\nbind = '0.0.0.0:7946'\njoin = ['a:7946', 'b:7946', '[::1]:7946']")
            .unwrap();
    assert_eq!((plain.forwarding, plain.shards), (true, 8_192));
    for keys in [
        "secret = \"abc\\n\"\njoin = 'A, b:7946 ::1'",
        "secret = 'abc'\nbind = '7946'\nadvertise = ''\nforwarding = 'True'\njoin = [' a ', 'b', '', '[::1]']",
    ] {
        assert_eq!(cluster(keys).unwrap(), plain);
    }
    for (keys, cause) in [
        ("", "cluster.secret: this is missing or empty"),
        ("secret = 'x'\nbind = 'eth0:7946'", "cluster.bind: \"eth0:7946\" is not an IP address"),
        (
            "secret = 'x'\njoin = 'http://a:7946'",
            "cluster.join: \"http://a:7946\" is not a host and port",
        ),
        ("secret = 'x'\nadvertise = '0.0.0.0'", "cluster.advertise: no member can connect"),
        ("secret = 'x'\nshards = 0", "cluster.shards: give a number from 1"),
    ] {
        let error = format!("{:#}", cluster(keys).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn variables_give_what_a_file_gives_and_win_over_it() {
    let file = r#"
        agent = { name = "pod-0", retention = "2d" }
        safety = { bulk_cap = 5 }
        console = { grafana_url = "https://grafana.example/sub" }
        cluster = { secret = "s", join = ["a", "b"], forwarding = false }
        [[broker]]
        urls = ["ssl://a:1", "ssl://b:1"]
        management_urls = ["http://a/jolokia", "http://b/jolokia"]
        user = "me"
        password = "p$${x} y"
        tls = { ca_file = "ca.pem" }
        dlq = [{ queue = "parked" }, { queue = "dead letters" }]"#;
    let variables = [
        ("BROKERSCOPE_AGENT_NAME", "pod-0"),
        ("BROKERSCOPE_AGENT_RETENTION", "2d"),
        ("BROKERSCOPE_AGENT_MAX_DATABASE_SIZE", ""),
        ("BROKERSCOPE_SAFETY_BULK_CAP", "5"),
        ("BROKERSCOPE_CONSOLE_GRAFANA_URL", "https://grafana.example/sub"),
        ("BROKERSCOPE_CLUSTER_SECRET", "s"),
        ("BROKERSCOPE_CLUSTER_JOIN", "a,b"),
        ("BROKERSCOPE_CLUSTER_FORWARDING", "False"),
        ("BROKERSCOPE_BROKER_URLS", "ssl://a:1 ssl://b:1"),
        ("BROKERSCOPE_BROKER_MANAGEMENT_URLS", "http://a/jolokia, http://b/jolokia"),
        ("BROKERSCOPE_BROKER_USER", "me"),
        ("BROKERSCOPE_BROKER_PASSWORD", "p${x} y"),
        ("BROKERSCOPE_BROKER_TLS_CA_FILE", "ca.pem"),
        ("BROKERSCOPE_BROKER_DLQ", "parked, dead letters"),
        ("BROKERSCOPE_CLUSTER_PORT_7946_TCP", "tcp://10.0.0.1:7946"),
        ("BROKERSCOPE_AGENT_SERVICE_HOST", "10.0.0.1"),
    ];
    let overridden =
        "agent.name = 'other'\n[[broker]]\nurls = 'tcp://c'\npassword_file = 'missing'";
    for text in ["", overridden] {
        assert_eq!(parse_with(text.as_bytes(), &variables).unwrap(), parse(file).unwrap());
    }
}

#[test]
fn a_bad_variable_is_named() {
    let two = format!("{MINIMAL}{MINIMAL}name = 'second'");
    for (text, name, value, cause) in [
        (MINIMAL, "BROKERSCOPE_AGENT_RETENTON", "1d", "did you mean `retention`?"),
        (MINIMAL, "BROKERSCOPE_BROKER_SAMPLE_INTERVAL", "soon", "is not a duration"),
        (MINIMAL, "BROKERSCOPE_BROKER_SAMPLE_INTERVAL", "1h", "from 50ms to 1m"),
        (MINIMAL, "BROKERSCOPE_BROKER_TLS_CA", "x", "unknown key"),
        (MINIMAL, "BROKERSCOPE_CONSOLE_GRAFANA_URL", "javascript:alert(1)", "not an http"),
        (MINIMAL, "BROKERSCOPE_CONSOLE_GRAFANA_URL", "http://a:hunter2@b", "leave that out"),
        (&two, "BROKERSCOPE_BROKER_PASSWORD", "hunter2", "which of the file's brokers"),
    ] {
        let error = format!("{:#}", parse_with(text.as_bytes(), &[(name, value)]).unwrap_err());
        assert!(error.starts_with(name) && error.contains(cause), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_mistake_in_a_convention_names_its_key_and_the_remedy() {
    for (keys, key, remedy) in [
        ("", "convention[0].request", "[convention.request]"),
        ("request.operation = 'task'", "request.operation", "\"header:NAME\""),
        ("request.operation = 'body:$.a.b'", "request.operation", "\"body:/a/b\""),
        ("request.operation = 'property:verb'", "request.operation", "\"header:verb\""),
        ("request.operaton = 'header:a'", "request.operaton", "did you mean `operation`"),
        ("request.when = { field = 'header:a', matches = '(' }", "request.when", "unclosed group"),
        (
            "request.when = { field = 'header:a', is = 1, missing = true }",
            "request.when",
            "in a list",
        ),
        ("request.id = 'header:a'", "convention[0].reply.id", "quotes `request.id`"),
        ("reply.error_type = 'header:a'", "convention[0].reply.error", "marks one"),
        ("request.reply_is = 'maybe'", "request.reply_is", "required"),
    ] {
        let error = format!(
            "{:#}",
            parse(&format!("{MINIMAL}[[convention]]\nname = 'acme'\n{keys}")).unwrap_err()
        );
        assert!(error.contains(key) && error.contains(remedy), "{error}");
    }
}

#[test]
fn a_route_names_a_convention_as_people_spell_it() {
    let named = |name: &str| {
        let config = parse(&format!(
            "[[broker]]\nurls = 'amqp://host'\nroute = [{{ request = 'a', convention = '{name}' }}]"
        ));
        config
            .map(|it| it.brokers[0].routes.get().declared[0].convention.clone().unwrap())
            .map_err(|it| format!("{it:#}"))
    };
    assert_eq!(named("oslo.messaging"), Ok("oslo-messaging".into()));
    assert_eq!(named(" Spring AMQP"), Ok("spring-amqp".into()));
    assert!(named("celary").unwrap_err().contains("did you mean \"celery\"?"));
    assert!(named("quarkus").unwrap_err().contains("no convention \"quarkus\" for rabbitmq"));
}

#[test]
fn a_dead_letter_convention_reaches_its_kind_of_broker_and_a_fault_names_its_key() {
    let with = |rest: &str| {
        let brokers = "[[broker]]\nurls = 'amqp://a'\n[[broker]]\nname = 'log'\nurls = 'kafka://b'";
        parse(&format!("{brokers}\n[[convention]]\nname = 'acme'\n{rest}"))
    };
    let config = with("dead_letter = { topic_header = 't', queues = '*.failed' }").unwrap();
    assert!(config.brokers.iter().map(|it| it.dead_letter_conventions.len()).eq([0, 1]));
    for (rest, key) in [
        ("dead_letter = { exchange_header = 'e' }", "convention[0].dead_letter.routing_key_header"),
        ("dead_letter = { queue_heder = 'q' }", "queue_heder"),
        ("brokers = 'artemis'\ndead_letter = { queue_header = 'q' }", "convention[0].brokers"),
    ] {
        let error = format!("{:#}", with(rest).unwrap_err());
        assert!(error.contains(key), "{error}");
    }
}
