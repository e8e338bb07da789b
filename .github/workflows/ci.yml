name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # New releases of the dependencies can break an unchanged main.
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04 # It has g++ and Chromium.
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        versions: [newest, lowest]
    steps:
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # for MongoDB
        with:
          init-shell: none
      - run: bash .ci/run ${{ matrix.versions }}
        env:
          PIP_NO_CACHE_DIR: "1"
