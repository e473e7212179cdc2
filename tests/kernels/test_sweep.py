"""Every op on both executors, against an independent reference, at sizes on both sides of each vector width and tile.

The rows are in sweep/. A family's rows for one size become one program. Compiling is dear, so the compiled
executor gets every second size.
"""

import functools
import itertools

import jax
import numpy as np
import pytest

import graphrt
from graphrt.ir import Op, is_inexact
from graphrt.ir.schema import SIGNATURES, attributes_of, every_signature
from graphrt.kernels.arrays import on_numpy
from graphrt.kernels.table import KERNELS, Key
from tests.kernels.sweep import classical, control, detection, elementwise, quantized, rows, sequences, tensors, windows

LENGTHS = [(1,), (7,), (61,), (67,), (259,), (4099,)]
WIDTHS = [(1,), (67,), (259,)]
SMALL = [(7,), (67,)]
IMAGES = [(3, 7, 5), (19, 13, 17), (67, 9, 35)]
FAMILIES = {
    **dict.fromkeys([elementwise.unary, elementwise.binary, tensors.reductions], LENGTHS),
    **dict.fromkeys([tensors.shapes, tensors.indexing, tensors.scans, tensors.linear], WIDTHS),
    **dict.fromkeys([sequences.recurrent, sequences.attention, quantized.quantized, detection.coding], WIDTHS),
    **dict.fromkeys([windows.convolutions, windows.pools, windows.resampling], IMAGES),
    **dict.fromkeys([elementwise.edges, sequences.decoding, detection.selection], SMALL),
    **dict.fromkeys([classical.predictors, classical.text], SMALL),
    **dict.fromkeys([control.lists, control.calls, control.random], SMALL),
}
TOLERANCE = 1e-5  # Of a result's largest finite element.


@functools.cache
def rows_of(family, size):
    rows.rng.bit_generator.state = np.random.default_rng(size).bit_generator.state
    return list(family(*size))


def program_of(table):
    """A program with the results of every row, and its inputs."""
    b, inputs, numbers = graphrt.Builder(), {}, itertools.count()

    def operand(value):
        if isinstance(value, tuple):
            return b.op("sequence", *map(operand, value))
        if not isinstance(value, np.ndarray):
            return value
        inputs[name := f"in{len(inputs)}"] = value
        return b.input(name, [None] * value.ndim, value.dtype)

    for kind, operands, attrs, results in table:
        for value in b.ops(kind, *map(operand, operands), outputs=len(results), **attrs):
            b.output(f"out{next(numbers)}", value)
    return b.build(), inputs


def compare(got, want):
    if isinstance(want, dict):
        assert got == want
        return
    if want is None or isinstance(want, list):
        assert type(got) is type(want)
        for pair in zip(got or (), want or (), strict=True):
            compare(*pair)
        return
    dtype = {"float64": np.float32, "complex128": np.complex64}.get(want.dtype.name, want.dtype)
    assert (got.dtype, got.shape) == (dtype, want.shape)
    if is_inexact(dtype):
        got, want = (np.asarray(x).astype(complex if want.dtype.kind == "c" else float) for x in (got, want))
        np.testing.assert_allclose(got, want, 0, TOLERANCE * abs(want[np.isfinite(want)]).max(initial=0))
    else:
        np.testing.assert_array_equal(got, want)


def cases(executor, chosen):
    for family, sizes in FAMILIES.items():
        for size in sizes[chosen]:
            yield pytest.param(family, size, executor, id=f"{executor}-{family.__name__}-{'x'.join(map(str, size))}")


@pytest.mark.parametrize(
    ("family", "size", "executor"), [*cases("direct", slice(None)), *cases("compiled", slice(1, None, 2))]
)
def test_a_family_of_ops(family, size, executor, tmp_path):
    table = rows_of(family, size)
    outputs = graphrt.run_program(*program_of(table), folder=tmp_path, executor=executor)
    wanted, faults = [(row, want) for row in table for want in row.results], []
    for got, (row, want) in zip(outputs.values(), wanted, strict=True):
        try:
            compare(got, want)
        except AssertionError as error:
            faults.append(f"{row.kind} {row.attrs}: {error}")
    assert not faults, "\n".join(faults)


def test_every_op_has_a_row():
    swept = {row.kind for family, sizes in FAMILIES.items() for row in rows_of(family, sizes[0])}
    assert {kind for kind in every_signature() if not kind.startswith("_")} == swept


def awkward(value):
    """The same numbers, read-only, with the axes in the opposite order in memory and the last one backwards."""
    if isinstance(value, tuple):
        return list(map(awkward, value))
    if value is None:
        return None
    x = np.array(value, np.float32 if isinstance(value, float) else None)
    x = np.asfortranarray(x[..., ::-1])[..., ::-1] if x.ndim else x
    x.flags.writeable = False
    return x


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_on_numpy_a_body_takes_any_strides_and_leaves_jax_alone(family):
    for kind, operands, attrs, results in rows_of(family, FAMILIES[family][1]):
        if not SIGNATURES[kind].context:
            with on_numpy(), jax.transfer_guard("disallow_explicit"):
                got = KERNELS[kind][Key()](list(map(awkward, operands)), attributes_of(Op(kind, (), (), attrs)))
            assert all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(got)), kind
            for pair in zip(got if isinstance(got, tuple) else [got], results, strict=False):
                compare(*pair)
