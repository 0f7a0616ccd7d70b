name: newest-torch

# A change in PyTorch must show here before it reaches a user.
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  drills:
    runs-on: ubuntu-24.04
    # As in test.yml.
    container:
      image: python:3.11-bookworm
      options: --init --privileged
    env:
      CI: "true"
      PIP_NO_CACHE_DIR: "1"
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - run: apt-get update && apt-get install -y --no-install-recommends iproute2 nodejs npm systemd
      - run: make test-torch TORCH=newest
