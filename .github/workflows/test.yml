# This has passed actionlint, but has never run on GitHub.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"

permissions:
  contents: read

concurrency:
  group: test-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      # The test hosts need root. sudo drops CI=true, so the tests that need cgroups of version 1,
      # which these runners lack, skip and say so.
      - name: Test
        env:
          SUITE: ${{ github.event_name == 'schedule' && 'scripts/test --all' || '.ci/run' }}
        run: sudo env PATH="$PATH" CCACHE_DIR="$RUNNER_TEMP/ccache" bash -c "$SUITE"

  docs:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: scripts/docs
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: build/site
