#!/usr/bin/env bash
# The tests on the newest JAX, with the extension built against the oldest jaxlib.
# Usage: newest_jax.sh PYTHON [PYTEST_ARGUMENT...]     NEW_PYTHON is the interpreter, which must be 3.12 or later.
set -euo pipefail
test -d .venv-newest || "${NEW_PYTHON:-python3.13}" -m venv .venv-newest
.venv-newest/bin/python -m pip install --quiet --upgrade jax jaxlib --editable ".[dev]"
.venv-newest/bin/python -m pytest -q -n 2 --dist loadfile "${@:2}"
