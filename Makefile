# Each target sets up what it needs in $(VENV). For another Python: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
NATIVE = $(wildcard graphrt/native/*/*.cc graphrt/native/*/*.h)

.DEFAULT_GOAL := test
.PHONY: help demo test lint check bench fuzz examples reference wheels test-windows

help: ## List these targets.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-14s%s\n", $$1, $$2}' Makefile

demo: $(VENV)/.demo ## Fine-tune a small model on bundled data, and predict with it.
	$(BIN)/python examples/digits.py

test: lint ## Lint, types and tests.
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev ## Lint and types.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

check: $(VENV)/peers ## A comparison with a peer, as in CHECK="conformance -k resize". Without CHECK, list them.
	$(BIN)/python -m tools.check $(CHECK)

bench: $(VENV)/peers ## A benchmark, as in BENCH="calls -k MiniLM". Without BENCH, list them.
	$(BIN)/python -m tools.bench $(BENCH)

fuzz: $(VENV)/.dev $(VENV)/.fuzz ## Fuzz the parsers, or one, as in FUZZ="onnx --seconds 60".
	$(BIN)/python -m tools.fuzz $(FUZZ)

EXAMPLES ?= $(patsubst examples/finetune_%.py,%,$(wildcard examples/finetune_*.py))
examples: $(VENV)/peers $(VENV)/.examples ## Fine-tune real models, or some, as in EXAMPLES="pictures text".
	$(BIN)/python -m pip install --quiet --no-deps nudenet rapid_layout
	for name in $(EXAMPLES); do $(BIN)/python examples/finetune_$$name.py build/examples/$$name || exit; done

reference: $(VENV)/.dev ## Write the docs' lists of ops, and the tests' snapshots, from the code.
	$(BIN)/python -m tools.reference --snapshot
	$(BIN)/python -m tools.onnx_ops
	$(BIN)/python -m tools.check.paddle_ops.document

wheels: $(VENV)/wheel-tools ## Build into dist/ the wheels that this machine can.
	$(BIN)/python -m tools.wheels

test-windows: $(VENV)/wheel-tools ## Build the wheel for Windows, and test it under Wine.
	$(BIN)/python -m tools.wheels --only windows
	$(BIN)/python -m tools.wheels.wine

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The build's own tools stay in $(VENV), so that only the C++ files that changed are compiled again.
$(VENV)/build-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet cmake ninja \
	  $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"])')
	command -v $(CXX) >/dev/null || $(BIN)/python -m pip install --quiet ziglang
	touch $@

# Depend on $(VENV)/.dev, $(VENV)/.bench and so on to get that extra installed.
$(VENV)/.%: $(VENV)/build-tools $(NATIVE) graphrt/native/CMakeLists.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --config-settings build-dir=$(VENV)/build --editable ".[$*]"
	touch $@

# OpenVINO comes without its dependencies, which leaves out its telemetry.
$(VENV)/peers: $(VENV)/.bench
	$(BIN)/python -m pip install --quiet --no-deps openvino
	touch $@

$(VENV)/wheel-tools: $(VENV)/build-tools
	$(BIN)/python -m pip install --quiet ziglang "auditwheel; sys_platform == 'linux'" "patchelf; sys_platform == 'linux'"
	touch $@
