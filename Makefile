PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SEED ?= 1
BENCHMARKS := $(filter-out __init__ common fuzz fuzz_targets log_corpus nccl_accuracy,$(basename $(notdir $(wildcard benchmarks/*.py))))

.PHONY: help demo check test lint test-torch test-gpu wheels test-cluster test-frameworks generate fuzz megatron $(BENCHMARKS:%=bench-%)

help:
	@echo "make demo          a real CPU job: why it is slow, who hangs it, and where its hours went"
	@echo "make check         the linters, and every test that needs no torch; it installs none"
	@echo "make test          lint, type-check and run the tests"
	@echo "make test-torch    the drills with another PyTorch: TORCH=2.14.1, or TORCH=newest"
	@echo "make test-gpu      a short set of drills on real GPUs, with the torch in TORCH_PYTHON; ALL=1 for every drill"
	@echo "make wheels        download what test-gpu installs, for a node with no network"
	@echo "make test-cluster  the chart on a real Kubernetes, and the installer on a real Slurm (needs root)"
	@echo "make test-frameworks  train under Trainer, Lightning, DeepSpeed, Ray Train and mpirun"
	@echo "make generate      rewrite the generated probe, rules, dashboards, manifest and reference pages"
	@echo "make fuzz          fuzz each reader of untrusted input"
	@echo "make bench-NAME    with SEED=n, TORCH=version and ARGS=...; NAME is one of: $(BENCHMARKS)"

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	@echo "Installing the $* environment into $(VENV); the first time takes a few minutes."
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

# It holds all that the linters need.
$(VENV)/.installed-dev: $(VENV)/.installed-check

.PRECIOUS: $(VENV)/.installed-%

demo: $(VENV)/.installed-demo
	$(BIN)/python -m demo.run

lint: $(VENV)/.installed-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Many tests start the program, which is quicker once it is compiled. GOGC spares promtool a sixth of its time.
COMPILE := $(BIN)/python -m compileall -q exporter lab
check test: export GOGC := 400

check: lint
	$(BIN)/python -m lab.toolchain
	$(COMPILE)
	$(BIN)/pytest -n 8 --dist loadfile --no-loadscope-reorder --ignore tests/drills \
		-m 'not torch and not gpu and not cluster and not frameworks' $(ARGS)

# The drills mostly wait, so there are more workers than a small machine has cores.
# In the order of their folders the long files come early, and no worker is left with one at the end.
test: $(VENV)/.installed-dev lint
	$(BIN)/python -m lab.toolchain
	$(COMPILE)
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# The released probes can read only the old NCCL backend.
ifneq ($(filter bench-compatibility,$(MAKECMDGOALS)),)
TORCH ?= 2.14.1
endif

# With TORCH, the jobs run in an environment that holds that release, and nothing of this project.
ifdef TORCH
TORCH_ENV := .venv-torch-$(TORCH)/.installed
export TORCH_PYTHON := $(abspath .venv-torch-$(TORCH)/bin/python)
endif

.venv-torch-%/.installed:
	@echo "Installing torch $* into $(@D); that takes a few minutes and 6 GB."
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(if $(filter newest,$*),--upgrade torch,torch==$*) gevent numpy
	@touch $@

# The newest release changes, so pip is asked each time.
.venv-torch-newest/.installed: FORCE
FORCE:

# The drills whose results depend on PyTorch's release. Those that compute alternate with those that wait.
TORCH_DRILLS := $(addprefix tests/drills/test_,$(addsuffix .py,scenarios hangs lone_rank no_harm faults stragglers steps waits pages selftest nccl_job))

# Those named test_itself are of the selftest's own workings, which no release changes.
test-torch: $(VENV)/.installed-dev $(TORCH_ENV)
	@test -n "$(TORCH)" || { echo "Name a release: make test-torch TORCH=2.14.1, or TORCH=newest"; exit 2; }
	$(BIN)/python -m lab.toolchain
	$(COMPILE)
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(TORCH_DRILLS) \
		-k "not test_itself$(if $(ONLY), and ($(ONLY)))" $(ARGS)

# The jobs run in TORCH_PYTHON: by default the first of these that has torch.
FOUND_PYTHON = $(shell for python in $(PYTHON) $(BIN)/python; do \
	$$python -c 'import sys, torch; print(sys.executable)' 2>/dev/null && break; done)
GPU_DRILLS := $(if $(ALL),tests/drills,tests/drills/test_selftest.py tests/drills/test_nccl_job.py)

test-gpu: $(VENV)/.installed-gpu
	TORCH_PYTHON=$(or $(TORCH_PYTHON),$(FOUND_PYTHON)) $(BIN)/pytest -m gpu $(GPU_DRILLS) tests/gpu $(ARGS)

# Run it on a machine with a network and the same Python, and copy the checkout with its wheels/ folder.
$(VENV)/.installed-gpu: export PIP_NO_INDEX := $(if $(wildcard wheels/*.whl),1,$(or $(PIP_NO_INDEX),0))
$(VENV)/.installed-gpu: export PIP_FIND_LINKS := $(strip $(PIP_FIND_LINKS) $(abspath $(wildcard wheels)))

wheels: | $(BIN)/python
	$(BIN)/pip wheel --quiet --wheel-dir wheels '.[gpu]' hatchling editables

test-cluster: $(VENV)/.installed-dev
	$(BIN)/python -m lab.toolchain
	$(BIN)/pytest -m cluster tests/cluster $(ARGS)

test-frameworks:
	$(MAKE) VENV=.venv-frameworks .venv-frameworks/.installed-frameworks
	.venv-frameworks/bin/python -m lab.toolchain
	.venv-frameworks/bin/pytest -n 2 -m frameworks tests/frameworks $(ARGS)

generate: $(VENV)/.installed-dev
	$(BIN)/python -m lab.toolchain
	$(BIN)/python -m lab.probe_bundle
	$(BIN)/python -m rules
	$(BIN)/python -m grafana
	$(BIN)/python -m lab.reference
	deploy/kubernetes/render.sh

fuzz: $(VENV)/.installed-dev $(VENV)/.installed-fuzz
	$(BIN)/python -m benchmarks.fuzz --seed $(SEED) $(ARGS)

# Only these drills use it, so it stays out of the environments that the tests install.
bench-accuracy: megatron
megatron: $(VENV)/.installed-dev $(TORCH_ENV)
	@$(or $(TORCH_PYTHON),$(BIN)/python) -m pip install --quiet megatron-core==0.16.1

bench-node bench-logs bench-compatibility: $(VENV)/.installed-released
bench-slow: .venv-torch-2.14.1/.installed $(VENV)/.installed-traces

$(BENCHMARKS:%=bench-%): bench-%: $(VENV)/.installed-dev $(TORCH_ENV)
	@$(BIN)/python -m lab.toolchain
	$(BIN)/python -m benchmarks.$* --seed $(SEED) $(ARGS)
