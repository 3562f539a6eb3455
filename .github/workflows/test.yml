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

defaults:
  run:
    shell: bash

jobs:
  make:
    name: ${{ matrix.targets }} (${{ matrix.os }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        targets: [test, test-slow]
        include:
          - { os: ubuntu-latest, targets: test-bounds test-avx2 test-old-triton test-new-triton }
          - { os: ubuntu-latest, targets: test-interop }
          - { os: ubuntu-latest, targets: lint docs }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: runner.os == 'Windows'
        run: choco install make --no-progress
      - run: make ${{ matrix.targets }} PYTHON=python
