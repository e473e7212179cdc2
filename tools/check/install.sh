#!/usr/bin/env bash
# Install the committed graphrt outside the checkout in each way, and use it.
# The ways are: without a compiler, from a git URL, and from a wheel that is built from an sdist. Then the tests run against
# the installed package. Usage: install.sh PYTHON [PYTEST_ARGUMENT...]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export GRAPHRT_CACHE=off

"$1" -m venv "$scratch/venv"
shift
export PATH="$scratch/venv/bin:$PATH"
cd "$scratch"
git clone --quiet "$checkout" source

use() {  # The argument says whether the native kernels should be there.
  graphrt convert source/tests/data/paddle/mlp_pir -o mlp.grt
  python - "$1" <<'PYTHON'
import sys, jax, numpy as np, graphrt, graphrt.native

assert (graphrt.native.ISA != "none") == (sys.argv[1] == "native")
assert graphrt.__file__.startswith(sys.prefix)
case = "source/tests/data/paddle/mlp_pir"
io, want, model = np.load(f"{case}/io_0.npz"), np.load(f"{case}/grad.npz"), graphrt.load("mlp.grt")
inputs = {key[3:]: io[key] for key in io if key.startswith("in.")}
name, output = next(iter(model.run(inputs).items()))
np.testing.assert_allclose(output, io["out.0"], atol=1e-5)
for key, gradient in graphrt.run_program_grad(model.program, inputs, model.params, {name: want["cot"]}).items():
    np.testing.assert_allclose(gradient, want[f"din.{key}" if key in inputs else f"dparam.{key}"], atol=1e-5)
print(f"{graphrt.native.ISA}: converted, ran and differentiated on Python {sys.version.split()[0]} with jax {jax.__version__}")
PYTHON
}

url="graphrt[convert] @ git+file://localhost$checkout"  # An older pip needs the host.
CC=false CXX=false pip install --quiet --no-cache-dir "$url"
use pure
pip uninstall --quiet --yes graphrt
pip install --quiet --no-cache-dir "$url"
use native
pip uninstall --quiet --yes graphrt
pip install --quiet build
python -m build --outdir wheels source >build.log
pip install --quiet "$(echo wheels/graphrt-*.whl)[dev]"
use native

# The tests that read the package's source find the installed one.
rm -rf source/graphrt source/build source/graphrt.egg-info
ln -s "$(python -c 'import graphrt; print(graphrt.__path__[0])')" source/graphrt
cd source
python -m pytest -q -n 2 --dist loadfile "$@"
