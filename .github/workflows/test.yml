# This workflow has not yet been run: only actionlint has read it. See docs/platforms.md.
name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The linters and every test, with none skipped for want of a package or a Vulkan driver.
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  # The real systems, which are otherwise only emulated or read.
  systems:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install .
      - run: rooftile demo
      - run: python -m pip install --editable ".[test]"
      - run: python -m pytest -n 2 --dist worksteal -rfEs
        env:
          PYTHONUTF8: "1"  # the tests read the docs, and Windows would take them for cp1252

  versions:
    strategy:
      fail-fast: false
      matrix:
        part: [extras, lowest, "3.12", "3.13", "3.14", 3.14t, "3.15"]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make platform-check PARTS=${{ matrix.part }}
