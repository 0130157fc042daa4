name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # tests/release compares with a released commit.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # .ci/run installs the programs that tests need with it.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: docker compose build
      - run: docker compose up --wait --wait-timeout 600
      - name: Get an answer
        run: >-
          curl --fail-with-body --silent --show-error http://127.0.0.1:8080/v1/chat/completions
          --json '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}'
      - if: failure()
        run: docker compose logs
