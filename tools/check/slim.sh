#!/usr/bin/env bash
# Install a wheel with only the slim install's packages, run a model there, and compare its disk with onnxruntime's.
# Usage: slim.sh PYTHON [WHEEL]. By default it takes the manylinux wheel that `make wheels` has put in dist/.
set -euo pipefail
python=$1 wheel=${2:-$(echo dist/graphrt-*manylinux*.whl)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install() { "$python" -m pip install --quiet --no-warn-conflicts --target "$scratch/$1" "${@:2}"; }
install graphrt --no-deps "$wheel" numpy msgpack xxhash ml_dtypes
install onnxruntime onnxruntime

cp programs/digits.* "$scratch"
cd "$scratch"
PYTHONPATH=graphrt "$python" -S -P -W error -c "
import numpy as np, graphrt
assert np.allclose(graphrt.load('digits.grt').run({'image': np.ones((2, 8, 8))})['probabilities'].sum(1), 1)"

megabytes() { du -sm --exclude='numpy*' "$1" | cut -f1; }
echo "Beside NumPy, the slim install takes $(megabytes graphrt) MiB, and onnxruntime $(megabytes onnxruntime) MiB."
(($(megabytes graphrt) < $(megabytes onnxruntime)))
