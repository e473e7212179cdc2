# Each target sets up what it needs in $(VENV). For another Python: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint programs gpu install-check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Depend on $(VENV)/.dev, $(VENV)/.bench and so on to get that extra installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

.DEFAULT_GOAL := test

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy

programs: $(VENV)/.demo
	$(BIN)/python tools/build_programs.py

gpu: $(VENV)/.bench $(VENV)/.cuda
	$(BIN)/python -m tools.gpu

install-check:
	PYTHON=$(PYTHON) tools/install_check.sh

# OpenVINO comes without its dependencies, which leaves out its telemetry.
BENCH ?= --write
.PHONY: bench
bench: $(VENV)/.bench $(if $(GRAPHRT_CORPUS),.venv-paddle3/bin/python)
	$(BIN)/python -m pip install --quiet --no-deps openvino
	$(BIN)/python -m tools.bench $(BENCH)
