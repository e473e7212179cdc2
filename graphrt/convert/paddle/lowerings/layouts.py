"""Paddle's ways to write a data layout and a window's padding."""

from collections.abc import Sequence
from typing import Any, Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var

DataFormat = Literal["NCHW", "NHWC", "NCDHW", "NDHWC", "NCL", "NLC", "NCW", "NWC", "NC", "AnyLayout", "ANYLAYOUT"]
PaddingAlgorithm = Literal["EXPLICIT", "SAME", "VALID"]


def layout_of(data_format: str) -> str:
    return "nhwc" if data_format.endswith("C") and data_format != "NC" else "nchw"


def padding_of(paddings: Sequence[int], algorithm: str, rank: int) -> dict[str, Any]:
    """Our attributes for Paddle's, which has one amount per axis, or the start and end of each axis in turn."""
    if algorithm != "EXPLICIT":
        return {"padding": "same_upper"} if algorithm == "SAME" else {}
    return {"pads": [*paddings, *paddings] if len(paddings) == rank else [*paddings[::2], *paddings[1::2]]}


def spatial_dims(s: BlockBuilder, x: Var, data_format: str) -> Var:
    return s.dims(x, 2) if layout_of(data_format) == "nchw" else s.dims(x, 1, -1)
