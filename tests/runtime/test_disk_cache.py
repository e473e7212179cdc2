import os
import subprocess
import sys

import numpy as np
import pytest

import graphrt
from graphrt.runtime import lru, plan
from tests.programs import one_op

X = np.array([-1, 2, 3], np.float32)


@pytest.fixture
def fresh(compiles, tmp_path, monkeypatch):
    """Run a program as a new process would, and say whether it had to compile."""
    monkeypatch.setenv("GRAPHRT_CACHE", str(tmp_path))

    def run(kind="exp", x=X, want=None, **options):
        monkeypatch.setattr(plan, "_plans", lru.LRU(4))
        before = len(compiles)
        got = graphrt.run_program(*one_op(kind, x), **options)["out0"]
        np.testing.assert_allclose(got, getattr(np, kind)(x) if want is None else want, rtol=1e-6)
        return len(compiles) > before

    return run


def entries(folder):
    return sorted((folder / "segments").iterdir())


@pytest.mark.posix
def test_the_key_covers_program_shape_dtype_and_device(fresh, tmp_path):
    variants = [{}, {"kind": "sin"}, {"x": X[:2]}, {"x": X.astype(float)}, {"device": "cpu:1"}, {"precision": "tf32"}]
    assert all(fresh(**variant) for variant in variants)
    assert not any(fresh(**variant) for variant in variants)
    assert (tmp_path / "segments").stat().st_mode & 0o077 == 0


def test_a_damaged_or_misplaced_entry_is_ignored(fresh, tmp_path):
    fresh("sin")
    (other,) = entries(tmp_path)
    fresh()
    (path,) = set(entries(tmp_path)) - {other}
    good = path.read_bytes()
    for content in (b"", good[:-1], good[:99] + bytes([good[99] ^ 1]) + good[100:], other.read_bytes()):
        path.write_bytes(content)
        assert fresh()
        assert not fresh()


def test_the_cache_is_bounded(fresh, tmp_path, monkeypatch):
    fresh()
    size = entries(tmp_path)[0].stat().st_size
    monkeypatch.setenv("GRAPHRT_CACHE_MB", str(2.5 * size / 2**20))
    for n in (1, 2, 0):
        fresh(x=np.ones(4 + n, np.float32))
    assert 0 < sum(path.stat().st_size for path in entries(tmp_path)) <= 2.5 * size
    assert not fresh(x=np.ones(4, np.float32))


@pytest.mark.posix
def test_a_folder_that_others_can_write_is_not_read(fresh, tmp_path):
    fresh()
    (tmp_path / "segments").chmod(0o777)
    with pytest.warns(UserWarning, match="Other users can write"):
        assert fresh()


def test_a_cache_that_cannot_be_written_costs_only_time(fresh, tmp_path):
    (tmp_path / "segments").write_text("a file")
    assert fresh() and fresh()


def test_a_users_kernel_is_never_cached(fresh, tmp_path, registries):
    fresh()
    graphrt.kernel("exp", dtype="float32")(lambda x: x + 1)
    assert fresh(want=X + 1) and fresh(want=X + 1)
    assert len(entries(tmp_path)) == 1


def test_processes_share_the_default_cache(tmp_path):
    code = """if True:
        import sys, jax, numpy as np, graphrt
        from tests.programs import one_op
        if sys.argv[1] == "warm":
            jax.stages.Lowered.compile = None
        x = np.arange(3.0)
        assert graphrt.run_program(*one_op("gather", x, np.array([2])))["out0"] == 2
        try:
            graphrt.run_program(*one_op("gather", x, np.array([3])))
        except graphrt.GraphrtError as error:
            print(error)
    """
    env = {**os.environ, "GRAPHRT_CACHE": "", "XDG_CACHE_HOME": str(tmp_path)}

    def start(mode):
        return subprocess.Popen([sys.executable, "-c", code, mode], env=env, stdout=-1, stderr=-2, text=True)

    for modes in (["cold", "cold"], ["warm"]):
        for process in [start(mode) for mode in modes]:
            assert process.communicate()[0] == "gather op '%0': An index is out of range for an axis of size 3.\n"
    assert len(entries(tmp_path / "graphrt")) == 1
