"""Run random cases on the native kernels of this process, and compare them with the ops' own bodies.

python -m tests.native.check [--cases N] [--first SEED] [--expected FILE]

The bodies run on NumPy. FILE has what they gave under JAX for the first tame cases.
"""

import argparse
import pickle
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from graphrt import GraphrtError, native
from graphrt.ir.schema import every_signature
from graphrt.runtime.devices import resolve
from graphrt.runtime.direct import BoundProgram, Settings
from graphrt.runtime.plan import Options, Plan
from tests.native.cases import Case


@contextmanager
def using(unit):
    """Says whether it could: a build has a stand-in only for the instructions that it lacks."""
    before = native.kernels.unit()
    try:
        yield not unit or native.kernels.use_unit(native.kernels.Unit[unit])
    finally:
        native.kernels.use_unit(before)


def on_native_kernels(case, threads):
    """The results, and the ops that ran their bodies instead. It runs twice, as some steps remember."""
    options = Options(resolve("cpu"), executor="direct", precision="bfloat16" if case.unit else "float32")
    on_bodies = set()

    def observer(op, operands, call, is_native):
        def watched(*args):
            result = call(*args)
            if result is NotImplemented or not is_native:
                on_bodies.add(op.kind)
            return result

        return watched

    with using(case.unit):
        bound = Plan(case.program, None, (), False, options).bind(case.params, observer)
        return [bound.run(case.inputs, 0, None, threads) for _ in range(2)][1], on_bodies


def on_numpy(case):
    plan = Plan(case.program, None, (), False, Options(resolve("cpu"), optimize=False))
    settings = Settings(plan.compiler, custom=frozenset(every_signature()))  # No native kernel takes such an op.
    return BoundProgram(plan.program, case.params, settings).run(case.inputs, 0, None, 1)


def assert_close(got, want):
    assert list(got) == list(want)
    for name, expected in want.items():
        assert (got[name].dtype, got[name].shape) == (expected.dtype, expected.shape), name
        if expected.dtype != np.float32:
            np.testing.assert_array_equal(got[name], expected)
            continue
        scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1)
        np.testing.assert_allclose(got[name], expected, rtol=0, atol=5e-5 * scale)


def check_tame(seed, expected=None):
    case = Case(seed)
    got, on_bodies = on_native_kernels(case, 1 + seed // 7 % 4)
    assert not on_bodies, f"no native kernel took {on_bodies}"
    assert_close(got, on_numpy(case) if expected is None else expected)


def check_wild(seed):
    """What the body refuses is refused. What it computes, the kernel computes alike."""
    case = Case(seed, wild=True)
    if is_huge(case):
        return
    try:
        want = on_numpy(case)
    except GraphrtError:
        try:
            on_native_kernels(case, 2)
        except GraphrtError:
            return
        raise AssertionError("a kernel took what the body refuses") from None
    assert_close(on_native_kernels(case, 2)[0], want)


def is_huge(case):
    """Whether a result might just fit the address space, and so fill the machine's memory."""
    numbers = [n for op in case.program.ops for n in op.attrs.get("pads", ()) + op.attrs.get("strides", ())]
    numbers += [n for op in case.program.ops for n in op.attrs.get("dilations", ())]
    numbers += [n for op in case.program.ops if op.kind == "constant" for n in op.attrs["value"].array.flat]
    return any(2**20 < abs(float(n)) < 2**45 for n in numbers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--expected", type=Path)
    args = parser.parse_args()
    expected = pickle.loads(args.expected.read_bytes()) if args.expected else {}
    failed = 0
    for seed in range(args.first, args.first + args.cases):
        for wild in (False, True):
            try:
                check_wild(seed) if wild else check_tame(seed, expected.get(seed))
            except (AssertionError, GraphrtError) as error:
                failed += 1
                cause = " ".join(str(error).split())[:300]
                print(f"FAIL Case({seed}, {wild}), {Case(seed, wild).family.__name__}: {cause}")
    print(f"{native.ISA}: {2 * args.cases - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
