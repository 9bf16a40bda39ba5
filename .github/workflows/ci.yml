name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    name: Postgres (${{ matrix.postgres }})
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        postgres: [system, newest]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: Swatinem/rust-cache@v2
      - name: Let the tests make namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - if: matrix.postgres == 'system'
        run: scripts/test
        env:
          # Ubuntu's Chromium is a snap, which cannot read the tests' files.
          CHROMIUM_BIN: google-chrome
      # This build has neither PL/Perl nor PL/Python, so it runs only the tests of the protocol and of logins.
      - if: matrix.postgres == 'newest'
        run: |
          micromamba create --yes --prefix "$RUNNER_TEMP/postgres" --channel conda-forge postgresql=18
          PG_BIN=$RUNNER_TEMP/postgres/bin scripts/test --test proxy --test upstream --test acceptor
