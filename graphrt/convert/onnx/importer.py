"""An ONNX model as a Program and its parameters."""

from dataclasses import replace

import numpy as np

from graphrt.convert.onnx.graph import lower_model
from graphrt.convert.onnx.source import Source, opened
from graphrt.formats.shelf import let_go
from graphrt.ir import Program
from graphrt.ir.program import PRIVATE


def import_onnx(source: Source) -> tuple[Program, dict[str, np.ndarray]]:
    """Convert a file, its bytes or a ModelProto. The parameters are read-only, with the source's names and shapes."""
    with opened(source) as (model, source_file):
        program, stored = lower_model(model, source_file)
        params = {name: tensor.array for name, tensor in stored.items()}
    for array in params.values():  # The importer has looked into some.
        let_go(array)
    return program if source_file else replace(program, about=(*program.about, PRIVATE)), params
