name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    # The tests unpack their Prometheus from Debian's packages, read other processes as root, and make PID and
    # mount namespaces.
    container:
      image: python:3.11-bookworm
      options: --init --privileged
    env:
      PIP_NO_CACHE_DIR: "1"  # The two CUDA builds of torch take 12 GB as it is.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # For helm and actionlint.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: apt-get update && apt-get install -y --no-install-recommends iproute2 nodejs npm systemd
      - run: .ci/run

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: docker build -f deploy/Dockerfile -t localhost/nccl-exporter:test .
      - run: docker run --rm --read-only --cap-drop ALL localhost/nccl-exporter:test --version
