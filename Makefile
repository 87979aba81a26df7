# Each target sets up what it needs. testbed/README.md says what that is.

# Broker tests often wait, so more run at once than there are cores. Too many miss their deadlines.
TEST_THREADS ?= 3

# What the benchmarks are built with. `quick` builds much faster, and runs a little slower.
PROFILE ?= release

# What the demo runs: artemis, rabbitmq or kafka.
BROKER ?= artemis

# How long the soak goes on, and the seed that orders its faults. With none it picks one.
MINUTES ?= 30
SEED ?=

# The seeds of the conservation test, as a count or as ranges such as 7-7,20-30, and its brokers.
SEEDS ?= 20
BROKERS ?= artemis rabbitmq kafka

# How long each parser is fuzzed.
SECONDS_EACH ?= 600

.NOTPARALLEL:
.PHONY: demo check test test-all test-ignored test-frameworks test-install test-deploy test-image test-soak soak conservation fuzz lint audit bench

demo:
	@testbed/setup rust openssl $(BROKER)
	cargo build --locked
	@testbed/demo $(BROKER)

# All that needs no broker.
check: lint
	cargo test --locked -- --test-threads=$(TEST_THREADS)

test:
	@testbed/setup rust openssl artemis rabbitmq kafka sqlite
	cargo test --locked --features broker-tests -- --test-threads=$(TEST_THREADS)

test-all: test test-ignored test-frameworks conservation test-deploy test-install test-soak

# Those that are slow to set up.
test-ignored:
	@testbed/setup rust openssl artemis rabbitmq kafka kafka-3.9 artemis-2.57 jaeger browser
	@testbed/setup artemis-2.17 artemis-2.18 rabbitmq-3.12 rabbitmq-3.13 rabbitmq-4.1
	cargo test --locked --features broker-tests --test it -- --test-threads=$(TEST_THREADS) --ignored --skip soak:: --skip conservation::search:: --skip frameworks::

test-frameworks:
	@testbed/setup rust openssl artemis artemis-2.57 rabbitmq kafka frameworks
	cargo test --locked --features broker-tests --test it -- --test-threads=$(TEST_THREADS) --ignored frameworks::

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

# Each fault once, always in the same order.
test-soak:
	@$(MAKE) --no-print-directory soak MINUTES=0 SEED=1

soak:
	@testbed/setup rust openssl artemis rabbitmq kafka
	testbed/soak $(MINUTES) $(SEED)

conservation:
	@testbed/setup rust openssl $(BROKERS)
	CONSERVATION_SEEDS=$(SEEDS) cargo test --locked --features broker-tests --test it -- \
		--ignored --nocapture --test-threads=1 $(addprefix conservation::search::,$(BROKERS))

fuzz:
	testbed/fuzz $(SECONDS_EACH)

# Fetches the RustSec advisories, and so needs the internet.
audit:
	testbed/check-dependencies

lint:
	@testbed/setup rust openssl artemis rabbitmq kafka lint
	cargo fmt --check
	@# cargo fmt reaches neither the fuzzer nor modules that a macro declares.
	rustfmt --check --edition 2024 fuzz/parsers.rs src/model/conventions/dead_letters/*.rs
	cargo clippy --locked --no-default-features -- --deny warnings
	cargo clippy --locked --all-targets --features broker-tests -- --deny warnings
	shellcheck -x .ci/run $$(find deploy testbed testbed/frameworks -maxdepth 1 -type f -perm -u+x) testbed/lib/*
	testbed/check-console
	testbed/frameworks/check

bench:
	@testbed/setup rust openssl artemis rabbitmq kafka java-agent
	cargo bench --locked --profile $(PROFILE) --features internals
