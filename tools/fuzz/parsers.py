"""Each parser, as a function of a file. It must return, or raise a GraphrtError."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from graphrt.convert.onnx import import_onnx
from graphrt.convert.paddle import read_state_dict
from graphrt.convert.paddle.importer import read_graph
from graphrt.convert.paddle.lower import check_supported, lower
from graphrt.convert.paddle.weights import index_records, read_records
from graphrt.errors import GraphrtError
from graphrt.formats.checkpoint import read_checkpoint
from graphrt.formats.program_file import decode, encode, load_program
from graphrt.ir import DTYPES, Builder, Input, Program, TensorType
from graphrt.model import Model
from graphrt.tasks.data.preprocessing import preprocessing_for
from graphrt.tasks.data.texts import Encoder
from graphrt.tasks.ecosystems import recipe_around
from graphrt.tasks.recipe import read_recipe, with_recipe

RECIPE_FILES = (
    *("config.json", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json", "inference.yml"),
    *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json", "model.recipe.txt"),
)
MOST_ELEMENTS = 2**24  # Of a Paddle weight. For a larger one, the program would need a weights file of that size.


def program(path: Path) -> None:
    _check(load_program(path))


def checkpoint(path: Path) -> None:
    read, mapped = read_checkpoint(path), read_checkpoint(path, mmap=True)
    assert [array.tobytes() for array in read.values()] == [array.tobytes() for array in mapped.values()]


def onnx(path: Path) -> None:
    _check(import_onnx(path)[0])


def paddle_program(path: Path) -> None:
    """With the weights that it asks for, so that the lowerings are reached."""
    graph = read_graph(path)
    check_supported(graph)
    weights = {}
    for name, weight in graph.weights.items():
        shape = [1 if n is None else n for n in weight.type.shape or ()]
        if len(shape) > 32 or not all(type(n) is int for n in shape) or math.prod(filter(None, shape)) > MOST_ELEMENTS:
            return
        weights[name] = np.broadcast_to(np.ones((), DTYPES[weight.type.dtype or "float32"]), shape)
    _check(lower(graph, weights))


def paddle_parameters(path: Path) -> None:
    """For a program that takes any two tensors."""
    read_records(path, index_records(path, {"a": TensorType(), "b": TensorType()}))


def recipe(path: Path) -> None:
    """A JSON object of a model's metadata, and of the files beside it. A recipe that is accepted must also work."""
    try:
        entries = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in json.loads(path.read_bytes()).items()
        }
        files = {name: entries.pop(name).encode() for name in RECIPE_FILES if name in entries}
        metadata = dict(Program().with_metadata(entries).metadata)
    except (ValueError, AttributeError, RecursionError) as error:
        raise GraphrtError("The file does not stand for a model's metadata.") from error
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        found = recipe_around(Path(folder, "model.onnx"), metadata).recipe
    again = read_recipe(with_recipe({}, found))
    assert (again.picture, again.text, again.classes) == (found.picture, found.text, found.classes)
    if found.picture and math.prod(found.picture.size or ()) <= 2**18:
        how = preprocessing_for([Input("x", TensorType(("n", 3, "h", "w"), "float32"))], found.picture)
        assert all(np.isfinite(how.prepare(Image.new("RGB", size))[0][0]["x"]).all() for size in ((7, 5), (2, 9)))
    if found.text:
        b = Builder()
        b.output("y", b.input("ids", ["n", "t"], "int32"))
        Encoder(Model(b.build()), found.text).prepare(("a b", "b a b"))


def _check(found: Program) -> None:
    """A program that was accepted can be printed, and comes back equal from a file."""
    str(found)
    assert decode(encode(found, None, "copy"), "copy")[0] == found


PARSERS = {
    "program": program,
    "checkpoint": checkpoint,
    "onnx": onnx,
    "paddle-legacy": paddle_program,
    "paddle-pir": paddle_program,
    "paddle-parameters": paddle_parameters,
    "recipe": recipe,
    "state-dict": read_state_dict,
}


def accepts(parser: str, path: Path) -> bool:
    try:
        PARSERS[parser](path)
    except GraphrtError:
        return False
    return True
