"""Choosing parameters by patterns. A pattern fits a parameter's name, or the path of a layer that reads it."""

import difflib
import fnmatch
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program
from graphrt.ir.schema import SIGNATURES
from graphrt.runtime.inputs import names_in


def is_product(op: Op) -> bool:
    """Whether it multiplies floats, as a layer does with its weights."""
    return SIGNATURES[op.kind].product and not SIGNATURES[op.kind].quantized


def stored_in(program: Program) -> dict[str, str]:
    """The parameter behind each value that is one, or only a view of one."""
    owners = {param.name: param.name for param in program.params}
    for op in program.ops:
        if SIGNATURES[op.kind].views and op.inputs[0] in owners:
            owners[op.outputs[0]] = owners[op.inputs[0]]
    return owners


def layer_paths(program: Program) -> dict[str, set[str]]:
    """The paths of each parameter's layers, with slashes as in ONNX and with dots as in PyTorch.

    An exporter that renames a matrix leaves its layer's path in the node's name or notes, or in the name of the bias.
    Exporters also merge equal weights, so the name of a bias that several layers read says nothing.
    """
    owners = stored_in(program)
    paths: defaultdict[str, set[str]] = defaultdict(set)
    for name, path in json.loads(dict(program.about).get("onnx_layers", "{}")).items():
        paths[name] |= _spellings(f"/{path}/MatMul")
    readers = Counter(owners.get(name) for op in program.ops if not SIGNATURES[op.kind].views for name in op.inputs)
    matrices: dict[str, str] = {}  # The weight behind each product's result.
    for op in program.ops:
        read = [owners[name] for name in op.inputs if name in owners]
        if SIGNATURES[op.kind].views or not read:
            continue
        for name in read:
            paths[name] |= _spellings(op.origin)
        if is_product(op):
            matrices[op.outputs[0]] = read[0]
        elif op.kind == "add" and read[0].endswith(".bias") and readers[read[0]] == 1:
            for name in filter(matrices.__contains__, op.inputs):
                paths[matrices[name]] |= _spellings(f"/{read[0].removesuffix('.bias')}/MatMul")
    return paths


def matching(
    program: Program, paths: Mapping[str, set[str]], patterns: str | Iterable[str] | None, argument: str, verb: str
) -> set[str]:
    """The parameters that any of `patterns` fits. A parameter's exact name means that parameter alone."""
    names, found = [param.name for param in program.params], set()
    for pattern in () if patterns is None else names_in(patterns, argument):
        matches = [
            name
            for name in names
            if name == pattern
            or fnmatch.fnmatchcase(name, pattern)
            or (pattern not in names and any(fnmatch.fnmatchcase(path, pattern) for path in paths.get(name, ())))
        ]
        if not matches:
            known = [*names, *sorted({path for each in paths.values() for path in each})]
            close = difflib.get_close_matches(pattern, known, n=3, cutoff=0)
            raise GraphrtError(
                f"The pattern {pattern!r} {verb} nothing. It must match the whole of a parameter's name or of a "
                f"layer's path, with * for any text. The closest: {', '.join(map(repr, close)) or 'none'}."
            )
        found.update(matches)
    return found


def _spellings(origin: str) -> set[str]:
    """A node's name, and that of the layer around it. A name without a slash is no path: it tells only the op."""
    if "/" not in origin:
        return set()
    paths = {origin, origin.rpartition("/")[0]} - {""}
    return paths | {path.strip("/").replace("/", ".") for path in paths}
