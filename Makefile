# Each target sets up .venv/ when needed. `make help` lists them.
CONFIG ?= config.yaml
PROFILE ?= local
WORKDIR ?= .
PYTHON ?= python3

BIN := .venv/bin
RUNTIME := .venv/.runtime-installed
DEV := .venv/.dev-installed
BENCH := .venv/.bench-installed

# The build of torch: default, cpu, or a CUDA build such as cu126. .venv/ remembers it.
# It is not read from the environment, where other tools use the same name.
CHOSEN_TORCH := $(or $(shell cat .venv/torch-build 2>/dev/null),default)
TORCH := $(CHOSEN_TORCH)
ifneq ($(TORCH),$(CHOSEN_TORCH))
.PHONY: $(RUNTIME)
endif
IMAGE_TORCH = $(if $(filter file,$(origin TORCH)),,$(addprefix --torch=,$(filter cu%,$(TORCH))))

# Single quotes keep spaces and shell characters in users' paths whole.
quote = '$(subst ','\'',$(1))'
STUDY = $(call quote,$(CONFIG)) --workdir $(call quote,$(WORKDIR))
# Without CONFIG=, the study that last ran in the workdir.
LAST_STUDY = $(if $(filter file,$(origin CONFIG)),,$(call quote,$(CONFIG))) --workdir $(call quote,$(WORKDIR))
WHERE = --profile $(call quote,$(PROFILE))
# Only from the command line: the environment may use these names for something else.
given = $(if $(filter command line,$(origin $(1))),$($(1)))
PART = $(foreach one,$(call given,ONLY),--only $(call quote,$(one)))

.DEFAULT_GOAL := all
.PHONY: all plan status report dag doctor install containers lint format reference bench help \
	test test-cluster test-faults test-gpu test-install test-rendering test-slow test-studies

all: $(RUNTIME) ## Run the study, or ONLY= a part; CORES= limits it; ARGS= goes to Snakemake
	@$(BIN)/makelm run $(STUDY) $(WHERE) $(PART) $(addprefix --cores=,$(call given,CORES)) -- $(ARGS)

status: $(RUNTIME) ## Show what is done, running, queued and failed; ARGS=--watch follows a run
	@$(BIN)/makelm status $(LAST_STUDY) $(ARGS)

plan: $(RUNTIME) ## Check the study; say what would run, why, and its cost
	@$(BIN)/makelm plan $(STUDY) $(WHERE) $(PART)

report: $(RUNTIME) ## Write the report of what is done so far
	@$(BIN)/makelm report $(LAST_STUDY)

dag: $(RUNTIME) ## Print the graph of all steps for Graphviz
	@$(BIN)/makelm dag $(STUDY)

doctor: $(RUNTIME) ## Check this machine for the profile; ARGS=--submit runs a job, ARGS=--train every kind of step
	@$(BIN)/makelm doctor --workdir $(call quote,$(WORKDIR)) $(WHERE) $(ARGS)

install: $(RUNTIME) ## Only set up .venv/; TORCH=cu126 takes the CUDA 12 build of torch

containers: $(RUNTIME) ## Build the image and its SIF; ARGS= goes to `makelm containers`
	@$(BIN)/makelm containers $(WHERE) $(IMAGE_TORCH) $(ARGS)

test: $(DEV) ## Run the quick tests
	$(BIN)/pytest -n 2 --dist loadfile

test-studies: $(DEV) ## Run whole studies through Snakemake, with reruns and failures
	$(BIN)/pytest -n 2 --dist loadfile -m studies

test-cluster: $(DEV) ## Run studies on a real Slurm, podman and Apptainer (root, Debian)
	tests/cluster/install.sh
	$(BIN)/pytest -n 2 -m cluster tests/cluster

test-faults: $(DEV) ## Kill runs at random moments, fill the disk and damage files
	$(BIN)/pytest -n 2 -m faults

test-gpu: $(DEV) ## Run every kind of step on simulated GPUs (needs g++ and a CPU build of torch)
	PATH="$(CURDIR)/$(BIN):$$PATH" tests/support/simulated_cuda/run pytest -n 2 -m gpu tests/gpu

test-install: $(DEV) ## Install from a wheel and from git, and run a study far from here
	$(BIN)/pytest -m install tests/install

test-rendering: $(DEV) ## Open the report in Chromium and compile its LaTeX
	$(BIN)/pytest -m rendering tests/report

test-slow: $(DEV) ## Run the tests that need minutes or large downloads
	$(BIN)/pytest -m slow

lint: $(DEV) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" $(BIN)/snakefmt --check Snakefile rules
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: $(DEV) ## Reformat the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	PATH="$(BIN):$$PATH" $(BIN)/snakefmt Snakefile rules

reference: $(RUNTIME) ## Rewrite docs/reference.md from the settings classes
	$(BIN)/makelm schema --markdown > docs/reference.md

bench: $(BENCH) ## Time makelm beside its peers; DATA= names the input, ONLY= one benchmark
	@$(BIN)/python -m perf $(if $(DATA),--data $(call quote,$(DATA))) $(if $(ONLY),--only $(ONLY)) $(ARGS)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-15s %s\n", $$1, $$2}' Makefile
	@echo "Options: CONFIG=$(CONFIG) PROFILE=$(PROFILE) WORKDIR=$(WORKDIR) PYTHON=$(PYTHON) TORCH=$(TORCH)"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "makelm needs Python 3.11 or newer. Name one: make PYTHON=python3.12" >&2; exit 2; }
	@$(PYTHON) -m venv .venv

$(RUNTIME): envs/runtime.txt pyproject.toml | $(BIN)/pip
	@echo "Installing pinned dependencies into .venv/ (a few minutes, once)" >&2
	@$(BIN)/python envs/choose_torch.py $(call quote,$(TORCH)) >&2
	@$(BIN)/pip install --quiet --requirement envs/runtime.txt >&2
	@$(BIN)/pip install --quiet --no-deps --editable . >&2
	@touch $@

$(DEV): envs/dev.txt $(RUNTIME)
	@echo "Installing development tools into .venv/" >&2
	@$(BIN)/pip install --quiet --requirement envs/dev.txt >&2
	@touch $@

$(BENCH): envs/bench.txt $(DEV)
	@echo "Installing the benchmarks' peers into .venv/" >&2
	@$(BIN)/pip install --quiet --requirement envs/bench.txt >&2
	@touch $@
