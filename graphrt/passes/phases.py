"""Give an empty bin of a spectrum the phase 0.

ONNX has no atan2, so exporters write a phase as atan(imaginary / real) and then mend the quadrant. Where the signal is
flat, a bin is exactly 0 and that gives NaN, which spreads to all that follows. The source framework gave 0 there, and a
runtime with a rougher transform divides its rounding errors.
"""

from collections.abc import Collection
from dataclasses import replace

from graphrt.ir import Op, Program
from graphrt.passes.rewrite import Rewrite

_SPECTRA = ("stft", "dft")
_MOVES = ("identity", "gather", "slice", "split", "transpose", "reshape", "squeeze", "unsqueeze")


def mend_phases(program: Program, opaque: Collection[str]) -> Program:
    """Only 0 / 0 changes, and only where both numbers come straight from one transform."""
    if not any(op.kind in _SPECTRA for op in program.walk()):
        return program
    new = Rewrite(program, opaque)

    def transform_of(name: str) -> Op | None:
        while move := new.producer(name, *_MOVES):
            name = move.inputs[0]
        return new.producer(name, *_SPECTRA)

    for op in program.ops:
        inner = {name: mend_phases(value, opaque) for name, value in op.attrs.items() if isinstance(value, Program)}
        new.origin = op.origin
        new.keep(replace(op, attrs={**op.attrs, **inner}) if inner else op)
        if op.kind == "atan" and op.outputs[0] and (ratio := new.producer(op.inputs[0], "div")):
            first, second = map(transform_of, ratio.inputs)
            if first is not None and first is second and ratio.attrs.get("axis", -1) == -1:
                filled = new.add("logical_or", *(new.add("cast", part, dtype="bool") for part in ratio.inputs))
                new.alias[op.outputs[0]] = new.add("where", filled, op.outputs[0], ratio.inputs[0])
    return new.finish()
