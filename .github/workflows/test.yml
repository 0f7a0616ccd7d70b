name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    # The tests unpack their Prometheus from Debian's packages, and read other processes as root.
    container:
      image: python:3.11-bookworm
      options: --init --cap-add SYS_PTRACE --cap-add DAC_READ_SEARCH
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: apt-get update && apt-get install -y --no-install-recommends iproute2 systemd
      - run: make test

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: docker build -f deploy/Dockerfile -t localhost/nccl-exporter:test .
      - run: docker run --rm --read-only --cap-drop ALL localhost/nccl-exporter:test --version
