# WSL exports the host's name as NAME.
NAME := $(or $(filter-out $(shell uname -n),$(NAME)),smoke)
PYTHON ?= python3
# FBGEMM's CUDA build cannot be imported without an NVIDIA driver. Override with BUILD=cpu or BUILD=cuda.
BUILD ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),cuda,cpu)
# Of pytest. With 0, the tests run in pytest's own process, as a debugger needs.
WORKERS ?= 2

BIN := .venv/bin
INSTALLED := .venv/installed-$(BUILD)
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder
FBGEMM_cpu := fbgemm-gpu-cpu==1.8.0
FBGEMM_cuda := fbgemm-gpu==1.8.0

# The recipe reads these from the environment, so that a path may hold spaces and quotes.
export NAME DATA

.PHONY: experiment ui test test-slow test-all test-install lint setup

experiment: $(INSTALLED)
	@$(BIN)/recbench run "$$NAME" $${DATA:+--data "$$DATA"} $(ARGS)

ui: $(INSTALLED)
	@$(BIN)/recbench ui $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS)

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

test-install: $(INSTALLED)
	$(BIN)/pytest -m install tests/test_install.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(INSTALLED)

# TorchRec goes in without its dependencies, or pip would bring the CUDA build of FBGEMM everywhere.
# The two builds share one folder, so both are removed before either is installed.
$(INSTALLED): requirements.txt pyproject.toml
	$(if $(FBGEMM_$(BUILD)),,$(error BUILD is cpu or cuda, not "$(BUILD)"))
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("recbench needs Python 3.11 or newer: set PYTHON=...")'
	@echo "Setting up .venv with FBGEMM's $(BUILD) build. The first time takes a few minutes." >&2
	@rm -f .venv/installed-*
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --requirement requirements.txt >&2
	@$(BIN)/pip uninstall --quiet --quiet --yes fbgemm-gpu fbgemm-gpu-cpu >&2
	@$(BIN)/pip install --quiet --no-deps $(FBGEMM_$(BUILD)) torchrec==1.8.0 --editable . >&2
	@touch $@
