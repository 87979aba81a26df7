//! Runs generated jobs against real brokers, with and without faults, and accounts for every message.
//! `docs/faults.md` describes it.

mod artemis;
mod broker;
mod campaign;
mod faults;
mod kafka;
mod operator;
mod oracle;
mod rabbitmq;
mod scenario;

use self::artemis::ArtemisBroker;
use self::campaign::{run_seeds, seeds_from_environment};
use self::kafka::KafkaBroker;
use self::rabbitmq::RabbitBroker;
use crate::support::artemis::Artemis;
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::Rabbit;

// None of these has a fault that would reach the other tests on a shared broker.
const ARTEMIS_SEEDS: &[u64] = &[26, 39, 45, 46, 51];
const RABBITMQ_SEEDS: &[u64] = &[7, 18, 33, 37, 39];
const KAFKA_SEEDS: &[u64] = &[1, 10, 13, 14];

#[test]
fn jobs_on_artemis_account_for_every_message() {
    run_seeds(&ArtemisBroker::shared(Artemis::shared()), ARTEMIS_SEEDS);
}

#[test]
fn jobs_on_rabbitmq_account_for_every_message() {
    run_seeds(&RabbitBroker(Rabbit::shared()), RABBITMQ_SEEDS);
}

#[test]
fn jobs_on_kafka_account_for_every_message() {
    run_seeds(&KafkaBroker::shared(Kafka::shared()), KAFKA_SEEDS);
}

mod on_older_versions {
    use super::*;

    #[test]
    #[ignore = "slow to set up: make test-all"]
    fn oldest_artemis() {
        run_seeds(&ArtemisBroker::shared(Artemis::shared_oldest()), ARTEMIS_SEEDS);
    }

    #[test]
    #[ignore = "slow to set up: make test-all"]
    fn rabbitmq_3_13() {
        run_seeds(&RabbitBroker(Rabbit::shared_3_13()), RABBITMQ_SEEDS);
    }

    #[test]
    #[ignore = "slow to set up: make test-all"]
    fn rabbitmq_4_1() {
        run_seeds(&RabbitBroker(Rabbit::shared_4_1()), RABBITMQ_SEEDS);
    }

    #[test]
    #[ignore = "slow to set up: make test-all"]
    fn kafka_3_9() {
        run_seeds(&KafkaBroker::shared(Kafka::shared_3_9()), KAFKA_SEEDS);
    }
}

/// The seeds in `CONSERVATION_SEEDS`, with every kind of fault, on brokers of their own.
mod search {
    use super::*;
    use crate::support::rabbitmq::QUICK_STATISTICS;

    #[test]
    #[ignore = "takes minutes: make conservation"]
    fn artemis() {
        run_seeds(&ArtemisBroker::own(Artemis::start("")), &seeds_from_environment());
    }

    #[test]
    #[ignore = "takes minutes: make conservation"]
    fn rabbitmq() {
        let rabbit = Rabbit::start("conservation", QUICK_STATISTICS);
        run_seeds(&RabbitBroker(&rabbit), &seeds_from_environment());
    }

    #[test]
    #[ignore = "takes minutes: make conservation"]
    fn kafka() {
        let kafka = Kafka::start("conservation", "");
        run_seeds(&KafkaBroker::own(&kafka), &seeds_from_environment());
    }
}
