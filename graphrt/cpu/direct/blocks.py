"""Products with weights that are quantised by block."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import Call, Operand, packing
from graphrt.cpu.direct.chains import Step, chain_of
from graphrt.cpu.direct.endings import ending_of
from graphrt.cpu.direct.halves import Form
from graphrt.native import kernels


def bind_block_product(
    operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], form: Form
) -> Call | None:
    rows, layout = attrs["rows"], [attrs[name] for name in ("columns", "bits", "block_size", "rounds")]

    def by_row(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x.reshape(rows, -1))

    def bind(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None) -> Call:
        codes, scales = by_row(codes), by_row(scales)
        if zeros is not None:
            zeros = by_row(zeros if zeros.dtype == np.uint8 else zeros.astype(np.float32, copy=False))
        factor, bias, chain = ending_of(steps, None, len(codes), None)
        scales = scales if factor is None else scales * factor[:, None]
        return kernels.BlockLinear(codes, scales, zeros, *layout, bias, chain).run

    return packing(bind, operands[0], operands[1:])


def bind_gguf_product(
    operands: Sequence[Operand], attrs: Mapping[str, Any], steps: Sequence[Step], form: Form
) -> Call | None:
    rows, columns = attrs["shape"]

    def bind(data: np.ndarray) -> Call | None:
        if data.ndim != 1:
            return None
        blocks, chain = np.ascontiguousarray(data).reshape(rows, -1), chain_of(steps, after_product=True)
        return kernels.GgufLinear(blocks, attrs["format"], columns, rows, chain).run

    return packing(bind, operands[0], operands[1:])
