"""Bodies run on NumPy without JAX, and only the families that a program names are imported."""

import pickle
import subprocess
import sys

from graphrt.ir import DTYPES
from graphrt.ir.schema import SIGNATURES
from tests.kernels.test_facts import Case, all_rows

NARROW = [b"mxfp4", *(name.encode() for name, dtype in DTYPES.items() if dtype.isbuiltin == 2)]
RUN = """if True:
    import pickle, sys
    sys.modules["jax"] = sys.modules["ml_dtypes"] = None
    import graphrt.cpu.direct
    from graphrt.ir.schema import SIGNATURES
    from graphrt.kernels.arrays import on_numpy
    from graphrt.kernels.table import KERNELS, Key

    SIGNATURES["matmul"]
    loaded = [name for name in sys.modules if name.startswith("graphrt.kernels.layers.")]
    assert sorted(loaded) == ["graphrt.kernels.layers.linalg", "graphrt.kernels.layers.window"], loaded
    for kind, args, attrs in pickle.load(sys.stdin.buffer):
        with on_numpy():
            SIGNATURES[kind], KERNELS[kind][Key()](args, attrs)
"""


def test_every_body_runs_without_jax_and_ml_dtypes():
    cases = [Case(row) for row in all_rows() if not SIGNATURES[row.kind].context]
    calls = [(case.kind, case.args, case.attrs) for case in cases]
    usual = [call for call in calls if not any(word in pickle.dumps(call) for word in NARROW)]
    assert len(usual) > 0.9 * len(calls)
    subprocess.run([sys.executable, "-c", RUN], input=pickle.dumps(usual), check=True)
