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
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # The runner has no GPU, and PyPI's torch would bring gigabytes of CUDA libraries.
      - name: Install torch for the CPU
        run: |
          python -m venv .venv
          .venv/bin/python -m pip install "$(grep -om1 'torch==[0-9.]*' Makefile)" --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
