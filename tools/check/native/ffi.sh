#!/usr/bin/env bash
# More random cases for the native kernels under JAX, with their gradients.
# Usage: ffi.sh PYTHON [CASES]
GRAPHRT_FFI_CASES=${2:-40} exec "$1" -m pytest -q -n 2 tests/native/test_ffi.py -k random
