# Each target sets up what it needs. testbed/README.md says what that is.

# Broker tests mostly wait, so more of them run at once than there are cores.
TEST_THREADS ?= 4

# What the demo runs: artemis or rabbitmq.
BROKER ?= artemis

.PHONY: demo test test-all test-install lint bench

demo:
	@testbed/setup rust $(BROKER)
	cargo build --locked
	@testbed/demo $(BROKER)

test:
	@testbed/setup rust artemis rabbitmq
	cargo test --locked --features broker-tests -- --test-threads=$(TEST_THREADS)

test-all: test
	@testbed/setup artemis-2.57 jaeger
	cargo test --locked --features broker-tests --test it -- --test-threads=$(TEST_THREADS) --ignored
	$(MAKE) test-install

test-install:
	@testbed/setup rust artemis
	testbed/check-install

lint:
	@testbed/setup rust artemis rabbitmq lint
	cargo fmt --check
	cargo clippy --locked -- --deny warnings
	cargo clippy --locked --all-targets --all-features -- --deny warnings
	shellcheck -x .ci/run $$(find testbed -maxdepth 1 -type f -perm -u+x) testbed/lib/*

bench:
	@testbed/setup rust artemis rabbitmq
	cargo bench --locked --features internals
