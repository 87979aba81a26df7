name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      # As in .ci/run, so that its build serves the later steps too.
      CARGO_INCREMENTAL: "0"
      CARGO_PROFILE_DEV_DEBUG: "false"
    steps:
      - uses: actions/checkout@v4
        with:
          # testbed/check-install clones the checkout.
          fetch-depth: 0
      - uses: actions/cache@v4
        with:
          path: ~/.cache/brokerscope
          key: testbed-${{ hashFiles('testbed/setup', 'testbed/lib/**', 'testbed/java/**', 'testbed/frameworks/**') }}
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Allow the user namespaces of testbed/check-deploy and testbed/soak
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
      - run: make test-ignored test-frameworks test-deploy test-install test-soak audit
