import shlex
from typing import NamedTuple

import numpy as np
import pytest

import graphrt
from graphrt.cli import main
from tests.programs import dense


class Result(NamedTuple):
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command line in a folder that holds dense.grt and x.npy. With `error`, it must fail with that message."""
    monkeypatch.chdir(tmp_path)
    graphrt.Model(*dense()).save("dense.grt")
    np.save("x.npy", np.arange(6, dtype="float32").reshape(2, 3))

    def run(line, *more, error=None):
        try:
            status = main([*shlex.split(line), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        result = Result(*capsys.readouterr())
        assert all(text.isprintable() for text in (result.out + result.err).split("\n"))
        if error is None:
            assert status == 0, result.err
        else:
            assert status != 0 and result.err.count("graphrt: error: ") == 1
            assert error in result.err.splitlines()[-1]
        return result

    return run
