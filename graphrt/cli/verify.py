"""`graphrt convert --verify`: compare a converted model with its source's own runtime, or its ONNX form with it."""

import tempfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphrt.cli.feeds import inputs_from
from graphrt.cli.terminal import printable, progress, show, show_table
from graphrt.convert.references import OnnxRuntime, Reference
from graphrt.errors import GraphrtError
from graphrt.ir import Program, is_inexact
from graphrt.ir.schema import is_random
from graphrt.model import Model
from graphrt.passes.prune import fetching, prune

if TYPE_CHECKING:
    from graphrt.convert.onnx.writer import OnnxModel

# How far a float may be off, as a share of its tensor's largest magnitude, by the model's narrowest float.
TOLERANCES = {"bfloat16": 1e-1, "float16": 2e-2, "float32": 1e-3, "complex64": 1e-3}
TOLERANCE_OF_FLOAT64 = 1e-6
FLOOR = 1e-3  # A tensor counts as at least this large: one of rounding noise alone has nothing to be compared by.


class Comparison(NamedTuple):
    matches: bool
    text: str


def verify(args: Namespace, reference: Reference, program: Program, params: Mapping[str, Any]) -> None:
    """Print how each output compares, or raise an error that names the first value that differs."""
    inputs = inputs_from(args, program, random=True)
    with progress(f"Comparing with {reference.name}"):
        model = Model(program, params, "cpu")
        found = model.run(inputs)
        expected = dict(zip(found, reference.outputs(inputs), strict=False))
    names = [name for name in found if not any(map(is_random, prune(fetching(program, [name])).ops))]
    if not names or len(expected) != len(found):
        cause = f"{reference.name} gives only {len(expected)} outputs" if names else "every output is random"
        raise GraphrtError(f"There is nothing to compare, because {cause}. Leave out --verify.")
    tolerance = _tolerance(program, found) if args.tolerance is None else args.tolerance
    results = {name: compare(found[name], expected[name], tolerance) for name in names}
    if wrong := next((name for name in names if not results[name].matches), None):
        with progress("Looking for the first difference"):
            cause = _cause(reference, model, inputs, wrong, expected[wrong], tolerance)
        raise GraphrtError(
            f"Output {wrong!r} differs from {reference.name}'s: {results[wrong].text}. {cause} Nothing was written."
        )
    show(f"Matches {reference.name}, with a tolerance of {tolerance:g}:")
    show_table([(name, results[name].text if name in results else "random, not compared") for name in found], (), "  ")


def verify_written(args: Namespace, model: "OnnxModel", program: Program, params: Mapping[str, Any]) -> None:
    """Run the ONNX form of the program in onnxruntime, from a scratch folder."""
    with tempfile.TemporaryDirectory() as folder:
        reference = OnnxRuntime(Path(folder, "model.onnx"))
        with progress("Writing a copy to run"):
            model.save(reference.path)
        verify(args, reference, program, params)


def compare(found: Any, expected: Any, tolerance: float) -> Comparison:
    """Integers, shapes, infinities and NaNs must be equal."""
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        items = [compare(*pair, tolerance) for pair in zip(found, expected, strict=True)]
        return next((item for item in items if not item.matches), Comparison(True, f"a list of {len(items)}"))
    if isinstance(found, dict) and isinstance(expected, dict) and list(found) == list(expected):
        return compare(np.array(list(found.values())), np.array(list(expected.values())), tolerance)
    if _type(found) != _type(expected) or found is None:
        return Comparison(found is expected, f"it is {_type(found)} here, and {_type(expected)} there")
    if not found.size:
        return Comparison(True, "empty in both, so try real --inputs")
    shown = found, expected
    if is_inexact(found.dtype):
        found, expected = (x.astype("complex128" if x.dtype.kind == "c" else "float64") for x in (found, expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        with np.errstate(invalid="ignore"):
            errors = np.where((found == expected) | (np.isnan(found) & np.isnan(expected)), 0, np.abs(found - expected))
        wrong = ~(errors <= tolerance * max(scale, FLOOR))
        text = f"largest difference {errors.max():.2g}, in values up to {scale:.3g}"
        if missing := np.isnan(expected).sum():
            text += f"; {missing:,} of {found.size:,} are NaN in both, so try real --inputs"
        elif scale < FLOOR:
            text += ", which is too small to tell much, so try real --inputs"
    else:
        errors = wrong = found != expected
        text = "equal"
    if not wrong.any():
        return Comparison(True, text)
    worst = np.unravel_index(np.argmax(errors), found.shape)
    return Comparison(
        False,
        f"{wrong.sum():,} of {found.size:,} elements are off, and the one at {list(map(int, worst))} "
        f"is {shown[0][worst]!s} here, and {shown[1][worst]!s} there",
    )


def _type(value: Any) -> str:
    if isinstance(value, list):
        return f"a list of {len(value)}"
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else "absent"


def _tolerance(program: Program, outputs: Mapping[str, Any]) -> float:
    dtypes = {item.type.dtype for item in program.inputs} | {param.type.dtype for param in program.params}
    dtypes |= {op.attrs.get("dtype") for op in program.walk() if op.kind == "cast"}
    dtypes |= {value.dtype.name for value in outputs.values() if hasattr(value, "dtype")}
    return max(TOLERANCES.get(str(dtype), TOLERANCE_OF_FLOAT64) for dtype in dtypes | {None})


def _cause(reference: Reference, model: Model, inputs: Any, output: str, wanted: Any, tolerance: float) -> str:
    """Run both sides op for op, and compare each value that leads to `output` and that both have a name for."""
    needed = prune(fetching(model.program, [output]))
    makers = {name: op for op in needed.ops if op.kind != "constant" for name in op.outputs if name}
    try:
        expected = reference.values(inputs, list(makers)) | {needed.outputs[0].value: wanted}
        found = Model(model.program, model.params, "cpu", optimize=False).run(inputs, list(expected))
    except GraphrtError as error:
        return f"The values before it could not be compared. {error}"
    for name in filter(expected.__contains__, makers):
        if not (result := compare(found[name], expected[name], tolerance)).matches:
            return f"The first value that differs is {name!r}, from the {printable(makers[name].label)}: {result.text}."
    return "No value differs when the model runs op for op, so the optimiser is at fault: use optimize=False."
