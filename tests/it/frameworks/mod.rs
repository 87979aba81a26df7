//! Real frameworks on real brokers. Each verdict is held against what the framework's caller saw.

mod program;
mod run;
mod verdicts;

/// Where a framework runs.
#[derive(Clone, Copy)]
enum Broker {
    Artemis,
    /// It taps temporary queues only when told to.
    Artemis2_40,
    RabbitMq,
    Kafka,
    ArtemisWire,
    RabbitMqWire,
}

/// One of the testbed's programs, and what its messages give away.
#[derive(Clone, Copy)]
struct Framework {
    /// The name that `testbed/framework` takes, and then its options.
    command: &'static str,
    /// Where it sends, with `{}` for the test's prefix.
    queues: &'static [&'static str],
    /// `None` if its calls cannot be told from hand-written ones.
    convention: Option<&'static str>,
    timeout: &'static str,
    /// Whether the broker sees how long the caller waits.
    timeout_travels: bool,
    /// Whether a reply's outcome is only in a body that the agent must not deserialise.
    opaque_replies: bool,
    /// The fields of a flow that may be null, although the caller knows them.
    optional: &'static [&'static str],
}

impl Framework {
    const fn new(
        command: &'static str,
        queues: &'static [&'static str],
        convention: Option<&'static str>,
    ) -> Self {
        Self {
            command,
            queues,
            convention,
            timeout: "5s",
            timeout_travels: false,
            opaque_replies: false,
            optional: &[],
        }
    }
}

const CELERY: Framework = Framework::new("celery", &["{}celery"], Some("celery"));
const CELERY_LONG: Framework = Framework { command: "celery --long", timeout: "60s", ..CELERY };
const CELERY_GZIP: Framework = Framework { command: "celery --compression gzip", ..CELERY };
const CELERY_PICKLE: Framework = Framework {
    command: "celery --serializer pickle",
    opaque_replies: true,
    optional: &["errorType"],
    ..CELERY
};
const OSLO: Framework = Framework {
    timeout_travels: true,
    ..Framework::new("oslo-messaging", &["{}compute"], Some("oslo-messaging"))
};
const AIO_PIKA: Framework = Framework {
    ..Framework::new(
        "aio-pika",
        &["{}aio.quote", "{}aio.jobs", "{}aio.unread", "{}aio.missing"],
        Some("aio-pika"),
    )
};
const NAMEKO: Framework = Framework::new(
    "nameko",
    &["rpc-{}accounts", "evt-shop-oneway--{}accounts.oneway"],
    Some("nameko"),
);
const FASTSTREAM_RABBITMQ: Framework =
    Framework::new("faststream-rabbitmq", &["{}fast.quote"], Some("faststream"));
const FASTSTREAM_KAFKA: Framework =
    Framework { command: "faststream-kafka", ..FASTSTREAM_RABBITMQ };
const NESTJS_RABBITMQ: Framework =
    Framework::new("nestjs-rabbitmq", &["{}cats_queue"], Some("nestjs"));
const NESTJS_KAFKA: Framework =
    Framework::new("nestjs-kafka", &["{}cats.calls", "{}cats.events"], Some("nestjs"));
const SPRING_AMQP: Framework =
    Framework::new("spring-amqp", &["{}spring.quote"], Some("spring-amqp"));
const SPRING_KAFKA: Framework = Framework {
    // Nothing but the topic says what is called.
    optional: &["operation"],
    ..Framework::new("spring-kafka", &["{}spring.quote"], Some("spring-kafka"))
};
const QUARKUS: Framework = Framework::new("quarkus", &["{}quarkus.quote"], Some("quarkus"));
const SPRING_JMS: Framework =
    Framework { timeout_travels: true, ..Framework::new("spring-jms", &["{}jms.quote"], None) };
const CAMEL: Framework = Framework {
    timeout_travels: true,
    ..Framework::new("camel", &["{}camel.quote"], Some("camel"))
};
const CAMEL_TRANSFER: Framework = Framework { command: "camel --transfer-exception", ..CAMEL };
const MQTT: Framework = Framework::new("mqtt", &["{}service.math.add"], Some("mqtt"));
const PROTON: Framework = Framework::new("proton", &["{}examples"], None);
const STOMP: Framework = Framework::new("stomp", &["/queue/{}test"], None);

macro_rules! verdicts_are_the_callers {
    ($($test:ident: $framework:ident on $broker:ident,)*) => {
        $(
            #[test]
            #[ignore = "slow to set up: make test-all"]
            fn $test() {
                run::check(&$framework, Broker::$broker);
            }
        )*
    };
}

verdicts_are_the_callers! {
    aio_pika: AIO_PIKA on RabbitMq,
    camel: CAMEL on Artemis,
    camel_on_2_40: CAMEL on Artemis2_40,
    camel_with_transferred_exceptions: CAMEL_TRANSFER on Artemis,
    camel_with_transferred_exceptions_on_2_40: CAMEL_TRANSFER on Artemis2_40,
    celery: CELERY on RabbitMq,
    celery_with_a_task_that_outlasts_the_default_deadline: CELERY_LONG on RabbitMq,
    celery_with_compression: CELERY_GZIP on RabbitMq,
    celery_with_pickles: CELERY_PICKLE on RabbitMq,
    faststream_on_kafka: FASTSTREAM_KAFKA on Kafka,
    faststream_on_rabbitmq: FASTSTREAM_RABBITMQ on RabbitMq,
    mqtt: MQTT on Artemis,
    nameko: NAMEKO on RabbitMq,
    nestjs_on_kafka: NESTJS_KAFKA on Kafka,
    nestjs_on_rabbitmq: NESTJS_RABBITMQ on RabbitMq,
    oslo_messaging: OSLO on RabbitMq,
    proton: PROTON on Artemis,
    quarkus: QUARKUS on Kafka,
    spring_amqp: SPRING_AMQP on RabbitMq,
    spring_jms: SPRING_JMS on Artemis,
    spring_jms_on_2_40: SPRING_JMS on Artemis2_40,
    spring_kafka: SPRING_KAFKA on Kafka,
    stomp: STOMP on Artemis,
    wire_aio_pika: AIO_PIKA on RabbitMqWire,
    wire_camel: CAMEL on ArtemisWire,
    wire_camel_with_transferred_exceptions: CAMEL_TRANSFER on ArtemisWire,
    wire_celery: CELERY on RabbitMqWire,
    wire_celery_with_compression: CELERY_GZIP on RabbitMqWire,
    wire_celery_with_pickles: CELERY_PICKLE on RabbitMqWire,
    wire_faststream: FASTSTREAM_RABBITMQ on RabbitMqWire,
    wire_nameko: NAMEKO on RabbitMqWire,
    wire_nestjs: NESTJS_RABBITMQ on RabbitMqWire,
    wire_oslo_messaging: OSLO on RabbitMqWire,
    wire_proton: PROTON on ArtemisWire,
    wire_spring_amqp: SPRING_AMQP on RabbitMqWire,
    wire_spring_jms: SPRING_JMS on ArtemisWire,
}
