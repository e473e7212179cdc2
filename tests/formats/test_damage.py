"""Every truncation and every flipped bit gives an error that names the file, or exactly the original content."""

import numpy as np
import pytest

from graphrt.convert.load import read_model
from graphrt.errors import GraphrtError
from graphrt.formats.bundle import save_model
from graphrt.formats.checkpoint import read_checkpoint, read_header, save_combine
from graphrt.formats.program_file import load_program, save_program
from tests.formats.samples import BRANCHING_PARAMS, branching_program, same

PARAMS = {"b": np.arange(3, dtype=np.int16), "c": np.array(1 + 2j), "empty": np.zeros((0, 2), np.float32)}


def damage(path):
    """Damage the file in place in each way, and yield after each."""
    data = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(data):
            for bit in range(8):
                file.seek(position), file.write(bytes([byte ^ 1 << bit]))
                yield f"bit {bit} of byte {position}"
            file.seek(position), file.write(bytes([byte]))
        for size in (len(data) + 1, *reversed(range(len(data)))):
            file.truncate(size)
            yield f"size {size}"


def check(path, is_original):
    assert is_original()
    size, refused = path.stat().st_size, 0
    for change in damage(path):
        try:
            assert is_original(), change
        except GraphrtError as error:
            assert path.name in str(error), change
            refused += 1
    assert refused > 8 * size


def test_a_program(tmp_path):
    path, program = tmp_path / "m.grt", branching_program()
    save_program(program, path)
    check(path, lambda: load_program(path) == program)


@pytest.mark.parametrize(("params", "mmap"), [(PARAMS, False), (PARAMS, True), ({}, False)])
def test_a_checkpoint(tmp_path, params, mmap):
    path = tmp_path / "w.safetensors"
    save_combine(params, path, metadata={"step": "12"})
    header = read_header(path)
    check(path, lambda: same(read_checkpoint(path, mmap=mmap), params) and read_header(path) == header)


@pytest.mark.parametrize("pattern", ["*.grt", "*.safetensors"])
def test_either_file_of_a_model(tmp_path, pattern):
    program = branching_program()
    save_model(program, BRANCHING_PARAMS, tmp_path / "m.grt")

    def is_original():
        loaded, params = read_model(tmp_path / "m.grt")
        return loaded == program and same(params, BRANCHING_PARAMS)

    check(next(tmp_path.glob(pattern)), is_original)
