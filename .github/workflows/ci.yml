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
    env:
      # Ubuntu's Chromium is a snap, which cannot read the tests' files.
      CHROMIUM_BIN: google-chrome
    strategy:
      fail-fast: false
      matrix:
        postgres: [system, '14', '18']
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
      # These builds have no PL/Perl.
      - if: matrix.postgres != 'system'
        run: |
          micromamba create --yes --prefix "$RUNNER_TEMP/postgres" --channel conda-forge postgresql-plpython=${{ matrix.postgres }}
          PG_BIN=$RUNNER_TEMP/postgres/bin scripts/test -- --skip plperl
