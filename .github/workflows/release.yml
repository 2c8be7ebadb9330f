# This has passed actionlint, but has never run on GitHub. It keeps the sdist and the wheel as the
# run's artifacts, and publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/release
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
