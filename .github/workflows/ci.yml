name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - name: Install torch's CPU build, which saves gigabytes
        run: |
          python -m venv .venv
          .venv/bin/pip install "$(grep '^torch==' requirements-dev.txt)" --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
