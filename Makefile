# Each target sets up what it needs in $(VENV). For another Python: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint programs gpu install-check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The build's own tools stay in $(VENV), so that only the C++ files that changed are compiled again.
NATIVE = $(wildcard graphrt/native/*/*.cc graphrt/native/*/*.h)
$(VENV)/build-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet cmake ninja \
	  $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"])')
	touch $@

# Depend on $(VENV)/.dev, $(VENV)/.bench and so on to get that extra installed.
$(VENV)/.%: $(VENV)/build-tools $(NATIVE) graphrt/native/CMakeLists.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --config-settings build-dir=$(VENV)/build --editable ".[$*]"
	touch $@

.DEFAULT_GOAL := test

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

# The tests on the newest JAX, which needs Python 3.12 or later. The extension is built against the oldest jaxlib.
NEW_PYTHON ?= python3.13
.PHONY: test-newest-jax ffi-check
test-newest-jax:
	test -d .venv-newest || $(NEW_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade jax jaxlib --editable ".[dev]"
	.venv-newest/bin/python -m pytest -q -n 2 --dist loadfile $(TESTS)

# More random cases for the kernels under JAX, and their gradients.
ffi-check: $(VENV)/.dev
	GRAPHRT_FFI_CASES=$(or $(COUNT),40) $(BIN)/python -m pytest -q -n 2 tests/native/test_ffi.py -k random

programs: $(VENV)/.demo
	$(BIN)/python tools/build_programs.py

gpu: $(VENV)/.bench $(VENV)/.cuda
	$(BIN)/python -m tools.gpu

install-check:
	PYTHON=$(PYTHON) tools/install_check.sh

# OpenVINO comes without its dependencies, which leaves out its telemetry.
BENCH ?= --write
.PHONY: bench
bench: $(VENV)/.bench $(if $(GRAPHRT_CORPUS),.venv-paddle2/bin/python .venv-paddle3/bin/python)
	$(BIN)/python -m pip install --quiet --no-deps openvino
	$(BIN)/python -m tools.bench $(BENCH)

.PHONY: forest-bench
forest-bench: $(VENV)/.dev
	$(BIN)/python -m tools.bench.forests

# Real Paddle gets a Python of its own for each version. CASES is a regular expression.
CASES ?= .
.PHONY: paddle-check
paddle-check: $(VENV)/.convert .venv-paddle2/bin/python .venv-paddle3/bin/python
	rm -rf build/paddle-check
	.venv-paddle2/bin/python tools/paddle_check/record.py build/paddle-check '$(CASES)'
	.venv-paddle3/bin/python tools/paddle_check/record.py build/paddle-check '$(CASES)'
	$(BIN)/python tools/paddle_check/compare.py build/paddle-check '$(CASES)'

# Check cases as above, then keep them for the tests.
.PHONY: paddle-record paddle-recorded
paddle-record: paddle-check
	$(BIN)/python -m tools.paddle_check.recorded build/paddle-check '$(CASES)'

# The kept cases on both executors, with their gradients. This needs no Paddle.
paddle-recorded: $(VENV)/.convert
	rm -rf build/paddle-recorded
	$(BIN)/python -c "from tools.paddle_check.recorded import cases; list(cases('build/paddle-recorded'))"
	$(BIN)/python tools/paddle_check/compare.py build/paddle-recorded '$(CASES)'

PADDLE_2 = paddlepaddle==2.6.2 'numpy<2' setuptools
PADDLE_3 = paddlepaddle==3.3.1 setuptools
.venv-paddle%/bin/python:
	$(PYTHON) -m venv .venv-paddle$*
	$@ -m pip install --quiet $(PADDLE_$*) || (rm -rf .venv-paddle$* && false)

# Published models against onnxruntime. The first run downloads and exports them. ONLY is a pytest -k expression.
.PHONY: models
models: $(VENV)/.bench
	$(BIN)/python -m pytest -q -s tools/models -k '$(ONLY)'

# Five libraries, unchanged, on onnxruntime and on graphrt. DROP_IN takes their names, and --rounds.
.PHONY: drop-in
drop-in: $(VENV)/.bench
	$(BIN)/python -m tools.drop_in $(DROP_IN)

EXECUTOR ?= direct
.PHONY: conformance
conformance: $(VENV)/.dev
	$(BIN)/python -m tools.onnx_conformance -k '$(CASES)' --executor $(EXECUTOR)

# FUZZ takes parsers' names and --seconds, as in: make fuzz FUZZ="onnx --seconds 60"
.PHONY: fuzz checkpoint-bench scale
fuzz: $(VENV)/.dev $(VENV)/.fuzz
	$(BIN)/python -m tools.fuzz $(FUZZ)

checkpoint-bench: $(VENV)/.dev
	$(BIN)/python tools/checkpoint_bench.py

scale: $(VENV)/.dev
	$(BIN)/python -m tools.scale

# Exports that are killed at random moments must leave no mixed model. KILL takes models, --kills and --paddle.
.PHONY: kill-check
kill-check: $(VENV)/.bench
	$(BIN)/python tools/kill_exports.py $(KILL)

# Every corpus model in a plain optax loop, then fine-tuned Paddle models in real Paddle.
.PHONY: finetune-check
finetune-check: $(VENV)/.dev .venv-paddle2/bin/python .venv-paddle3/bin/python
	$(BIN)/python tools/finetune_check/loops.py "$${GRAPHRT_CORPUS:?}"
	$(BIN)/python tools/finetune_check/round_trips.py "$$GRAPHRT_CORPUS" .venv-paddle2/bin/python .venv-paddle3/bin/python

# Quantised MiniLM beside onnxruntime's quantisers, then resized heads in real Paddle.
.PHONY: edit-check
edit-check: $(VENV)/.bench .venv-paddle2/bin/python .venv-paddle3/bin/python
	$(BIN)/python -m tools.edit_check.quantization
	$(BIN)/python -m tools.edit_check.paddle_heads "$${GRAPHRT_CORPUS:?}" .venv-paddle2/bin/python .venv-paddle3/bin/python

# The ONNX writer: the corpus and the Paddle cases in onnxruntime, ONNX's node cases read again, and PP-OCR's speed.
.PHONY: writer-corpus writer-paddle writer-round-trip writer-bench
writer-corpus: $(VENV)/.dev
	$(BIN)/python -m tools.writer_check.cases corpus -k '$(CASES)'

PADDLE_2onnx = $(PADDLE_3) paddle2onnx==2.1.0 packaging
writer-paddle: $(VENV)/.dev .venv-paddle2onnx/bin/python
	$(BIN)/python -m tools.writer_check.cases paddle -k '$(CASES)' --paddle2onnx .venv-paddle2onnx/bin/python

writer-round-trip: $(VENV)/.dev
	$(BIN)/python -m tools.writer_check.round_trip -k '$(CASES)'
	$(BIN)/python -m tools.writer_check.round_trip -k '$(CASES)' --onnxruntime

writer-bench: $(VENV)/.dev
	$(BIN)/python -m tools.writer_check.speed "$${GRAPHRT_CORPUS:?}"

# The examples of `graphrt finetune`. Each fetches its model, makes its data, and fails if the result is not good enough.
EXAMPLES = finetune-pictures finetune-ocr finetune-text finetune-pairs
.PHONY: finetune-examples $(EXAMPLES) finetune-bench
finetune-examples: $(EXAMPLES)
$(EXAMPLES): finetune-%: $(VENV)/.bench $(VENV)/.examples
	$(BIN)/python examples/finetune_$*.py build/examples/$*

# A new head on ResNet-18 against a PyTorch loop, and the memory for many pictures. PART is "speed" or "memory".
finetune-bench: $(VENV)/.bench
	$(BIN)/python -m tools.finetune_bench $(PART)

# REC is a PP-OCR recognition model.
REC ?= $${GRAPHRT_CORPUS:?set it, or pass REC=MODEL}/paddle/ppocr_v4_rec_legacy
.PHONY: saliency
saliency: $(VENV)/.dev
	mkdir -p build/examples
	$(BIN)/python examples/saliency.py "$(REC)" build/examples/saliency.png

# Text from a language model, which is first built from its published weights. DECODER is a name in tools/decoders.
DECODER ?= smollm2-int4
PROMPT ?= The three most useful things to know about the sea are
.PHONY: generate
generate: $(VENV)/.bench
	folder=$$($(BIN)/python -m tools.decoders $(DECODER)) && \
	$(BIN)/python examples/generate.py "$$folder/model.onnx" "$$folder/tokenizer.json" "$(PROMPT)"

# The native kernels on random shapes and strides: under AddressSanitizer and UBSan, and built for Arm.
.PHONY: sanitize neon
sanitize: $(VENV)/.dev
	tools/native/sanitize.sh $(BIN)/python $(or $(COUNT),2000)

neon: $(VENV)/.dev
	tools/native/neon.sh $(BIN)/python $(or $(COUNT),210)
