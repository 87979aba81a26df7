# Each target sets up what it needs. testbed/README.md says what that is.

# Broker tests mostly wait, so more of them run at once than there are cores.
TEST_THREADS ?= 4

# Building OpenSSL for the Kafka client takes minutes, so all but releases use the system's.
export OPENSSL_NO_VENDOR = 1

# What the demo runs: artemis, rabbitmq or kafka.
BROKER ?= artemis

.NOTPARALLEL:
.PHONY: demo test test-all test-ignored test-install test-deploy test-image lint bench

demo:
	@testbed/setup rust openssl $(BROKER)
	cargo build --locked
	@testbed/demo $(BROKER)

test:
	@testbed/setup rust openssl artemis rabbitmq kafka sqlite
	cargo test --locked --features broker-tests -- --test-threads=$(TEST_THREADS)

test-all: test test-ignored test-deploy test-install

# Those that are slow to set up.
test-ignored:
	@testbed/setup rust openssl artemis rabbitmq kafka artemis-2.57 jaeger browser
	cargo test --locked --features broker-tests --test it -- --test-threads=$(TEST_THREADS) --ignored

test-install:
	@testbed/setup rust openssl artemis
	testbed/check-install

test-deploy:
	@testbed/setup rust openssl
	cargo test --locked --features broker-tests --test it --no-run
	testbed/check-deploy

# A release build, and so not part of test-all.
test-image:
	@testbed/setup rust openssl
	testbed/check-image

lint:
	@testbed/setup rust openssl artemis rabbitmq kafka lint
	cargo fmt --check
	cargo clippy --locked --no-default-features -- --deny warnings
	cargo clippy --locked --all-targets --all-features -- --deny warnings
	shellcheck -x .ci/run $$(find deploy testbed -maxdepth 1 -type f -perm -u+x) testbed/lib/*
	testbed/check-console

bench:
	@testbed/setup rust openssl artemis rabbitmq kafka
	cargo bench --locked --features internals
