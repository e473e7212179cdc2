"""Open a Paddle inference model of any generation."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphrt.convert.paddle.graph import MAX_PROGRAM_BYTES, Graph
from graphrt.convert.paddle.legacy import read_legacy
from graphrt.convert.paddle.locate import find_weights
from graphrt.convert.paddle.lower import check_supported, lower
from graphrt.convert.paddle.pir import read_pir
from graphrt.convert.paddle.weights import Record, index_records, read_records
from graphrt.convert.sniff import find_model
from graphrt.errors import GraphrtError
from graphrt.formats.reading import PathLike, reading
from graphrt.formats.shelf import Shelf
from graphrt.ir import Program


class Source(NamedTuple):
    path: Path  # Of the program.
    graph: Graph
    records: dict[Path, list[Record]]  # By weights file.


def import_paddle(path: PathLike) -> tuple[Program, dict[str, np.ndarray]]:
    """Convert a `.pdmodel`, a PIR `.json` or a `__model__`, given as a file, a folder or a path prefix."""
    source = open_source(path)
    with _naming(source.path):
        check_supported(source.graph)
    weights: dict[str, np.ndarray] = {}
    shelf = Shelf()
    for file, records in source.records.items():
        weights |= read_records(file, records, shelf)
    with _naming(source.path):
        program = lower(source.graph, weights)
    return program, {param.name: weights[param.name] for param in program.params}


def open_source(path: PathLike) -> Source:
    """Read the program, and check that its weights files fit it."""
    program = find_model(path).path
    graph = read_graph(program)
    files = find_weights(program, graph.weights)
    records = {file: index_records(file, {n: graph.weights[n].type for n in names}) for file, names in files.items()}
    return Source(program, graph, records)


def read_graph(path: Path) -> Graph:
    with reading(path) as file, _naming(path):
        if path.stat().st_size > MAX_PROGRAM_BYTES:
            raise GraphrtError(f"It is larger than {MAX_PROGRAM_BYTES >> 20} MiB, the limit for a Paddle program.")
        data = file.read()
        is_json = path.suffix.lower() == ".json" or re.match(rb'\{\s*"', data)
        try:
            graph = read_pir(data) if is_json else read_legacy(data)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise GraphrtError(f"It is not a well-formed Paddle program ({type(error).__name__}: {error}).") from error
        except MemoryError:
            raise GraphrtError("There is not enough memory to read it.") from None
        if not graph.output_names:
            raise GraphrtError(
                "It has no fetch op, so it is cut short or is not an inference model. "
                "Export one with paddle.jit.save or paddle.static.save_inference_model."
            )
    return graph


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except GraphrtError as error:
        raise GraphrtError(f"Cannot import {path}. {error}") from error
