PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SEED ?= 1
BENCHMARKS := $(filter-out __init__ common fuzz fuzz_targets log_corpus nccl_accuracy,$(basename $(notdir $(wildcard benchmarks/*.py))))

.PHONY: help demo test lint test-gpu test-cluster test-frameworks generate fuzz $(BENCHMARKS:%=bench-%)

help:
	@echo "make demo          hang one rank of a real CPU job, and watch the daemon name it"
	@echo "make test          lint, type-check and run the tests"
	@echo "make test-gpu      the drills on real GPUs, with the torch in TORCH_PYTHON"
	@echo "make test-cluster  the chart on a real Kubernetes, and the installer on a real Slurm (needs root)"
	@echo "make test-frameworks  train under Trainer, Lightning, DeepSpeed, Ray Train and mpirun"
	@echo "make generate      rewrite the generated probe, rules, dashboards, manifest and reference pages"
	@echo "make fuzz          fuzz each reader of untrusted input"
	@echo "make bench-NAME    with SEED=n and ARGS=...; NAME is one of: $(BENCHMARKS)"

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	@echo "Installing the $* environment into $(VENV); the first time takes a few minutes."
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

.PRECIOUS: $(VENV)/.installed-%

demo: $(VENV)/.installed-demo
	$(BIN)/python demo/run.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The drills mostly wait, so there are more workers than a small machine has cores.
test: lint
	$(BIN)/python -m lab.toolchain
	$(BIN)/pytest -n 4 --dist loadfile $(ARGS)

# The jobs run in TORCH_PYTHON: by default the first of these that has torch.
TORCH_PYTHON ?= $(shell for python in $(PYTHON) $(BIN)/python; do \
	$$python -c 'import sys, torch; print(sys.executable)' 2>/dev/null && break; done)

test-gpu: $(VENV)/.installed-gpu
	TORCH_PYTHON=$(TORCH_PYTHON) $(BIN)/pytest -m gpu tests/drills tests/gpu $(ARGS)

test-cluster: $(VENV)/.installed-dev
	$(BIN)/python -m lab.toolchain
	$(BIN)/pytest -m cluster tests/cluster $(ARGS)

test-frameworks:
	$(MAKE) VENV=.venv-frameworks .venv-frameworks/.installed-frameworks
	.venv-frameworks/bin/python -m lab.toolchain
	.venv-frameworks/bin/pytest -n 2 -m frameworks tests/frameworks $(ARGS)

generate: $(VENV)/.installed-dev
	$(BIN)/python -m lab.probe_bundle
	$(BIN)/python -m rules
	$(BIN)/python -m grafana
	$(BIN)/python -m lab.reference
	deploy/kubernetes/render.sh

fuzz: $(VENV)/.installed-dev $(VENV)/.installed-fuzz
	$(BIN)/python -m benchmarks.fuzz --seed $(SEED) $(ARGS)

$(BENCHMARKS:%=bench-%): bench-%: $(VENV)/.installed-dev
	@$(BIN)/python -m lab.toolchain
	$(BIN)/python -m benchmarks.$* --seed $(SEED) $(ARGS)
