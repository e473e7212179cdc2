"""Whatever happens to a save, the old or the new model opens whole, and nothing else is left."""

import errno
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

from graphrt.errors import GraphrtError
from graphrt.formats.bundle import save_model
from graphrt.formats.checkpoint import read_checkpoint, save_combine
from graphrt.formats.program_file import load_program, save_program
from tests.formats.faults import before_each_step
from tests.formats.samples import names_in, number_of, numbered_model, raw_checkpoint, sealed

# What is saved: how to save the one with a number, how to read the number back, and how many files it takes.
KINDS = {
    "model": (lambda n, path: save_model(*numbered_model(n), path), number_of, 2),
    "program": (
        lambda n, path: save_program(numbered_model(n)[0], path),
        lambda path: int(load_program(path).outputs[0].name[1:]),
        1,
    ),
    "checkpoint": (
        lambda n, path: save_combine(numbered_model(n)[1], path),
        lambda path: int(read_checkpoint(path)["w"][0]),
        1,
    ),
}


def writer(action, path, number):
    command = [sys.executable, "-m", "tests.formats.faults", action, str(path), str(number)]
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def failing(steps, nth, code, *, lasting):
    """A hook that fails the nth of these steps, and all later ones if `lasting`; and the list of its failures."""
    count, failures = itertools.count(), []

    def hook(step):
        if step in steps and (next(count) == nth or (lasting and failures)):
            failures.append(step)
            raise OSError(code, os.strerror(code))

    return hook, failures


@pytest.mark.parametrize("exists", [False, True], ids=["first save", "over an old one"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("steps", "code", "lasting"),
    [({"write", "fsync", "replace"}, errno.EIO, False), ({"write"}, errno.ENOSPC, True)],
    ids=["one step fails", "the disk fills"],
)
def test_the_nth_step_fails(tmp_path, kind, exists, steps, code, lasting):
    save, read, files = KINDS[kind]
    failed = set()
    for nth in itertools.count():
        path = tmp_path / str(nth) / "m.grt"
        path.parent.mkdir()
        if exists:
            save(1, path)
        hook, failures = failing(steps, nth, code, lasting=lasting)
        with pytest.MonkeyPatch.context() as patch:
            before_each_step(hook, patch.setattr)
            try:
                save(2, path)
                allowed = {2}
            except GraphrtError as error:
                assert f"m.grt: {os.strerror(code)}" in str(error)
                allowed = {1, 2} if exists else {None, 2}
        assert (read(path) if path.exists() else None) in allowed
        assert len(names_in(path.parent)) == files * path.exists(), (nth, failures)
        if not failures:
            break
        failed.update(failures)
    assert failed == steps


@pytest.mark.posix
def test_the_old_weights_stay_while_the_new_model_may_not_be_on_the_disk(tmp_path):
    path = tmp_path / "m.grt"
    save_model(*numbered_model(1), path)
    old = path.read_bytes()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(GraphrtError):
        before_each_step(failing({"fsync"}, 3, errno.EIO, lasting=True)[0], patch.setattr)
        save_model(*numbered_model(2), path)
    assert number_of(path) == 2
    path.write_bytes(old)  # What a power cut may do.
    assert number_of(path) == 1


@pytest.mark.posix
def test_the_writer_is_killed_at_each_step(tmp_path):
    with writer("die_at_each_step", tmp_path, 100) as process:
        assert (process.communicate()[1], process.returncode) == ("", 0)
    paths = [tmp_path / str(nth) / "m.grt" for nth in range(len(names_in(tmp_path)))]
    seen = [number_of(path) for path in paths]
    assert seen == sorted(seen) and set(seen[:-1]) == {1, 2}
    for path in paths:
        save_model(*numbered_model(3), path)
        assert len(names_in(path.parent)) == 2, "a save clears away what a killed one left"


@pytest.mark.posix
def test_the_operating_system_refuses_a_write_half_way(tmp_path):
    path = tmp_path / "m.grt"
    save_model(*numbered_model(1), path)
    with writer("run_out_of_room", path, 9000) as process:
        assert "m.grt: File too large" in process.communicate()[1]
    assert (number_of(path), len(names_in(tmp_path))) == (1, 2)


def many_lists(path):
    empty_lists = b"\xdd" + (10**6).to_bytes(4) + b"\x90" * 10**6
    start = msgpack.packb({"format": "graphrt", "version": 1, "program": None, "checksum": None}).split(b"\xc0")
    path.write_bytes(sealed(start[0] + b"\xdc\0\x1e" + empty_lists * 30 + start[1] + b"\xc4\x10" + bytes(16)))


def huge_tensor(path):
    path.write_bytes(raw_checkpoint({"w": {"dtype": "U8", "shape": [2**32], "data_offsets": [0, 2**32]}}))
    os.truncate(path, path.stat().st_size + 2**32)


@pytest.mark.posix
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
@pytest.mark.parametrize(
    ("write", "name", "message"),
    [(many_lists, "m.grt", "limit of 20,000,000"), (huge_tensor, "w.safetensors", "needs more memory")],
)
def test_too_much_is_refused_under_a_memory_cap(tmp_path, write, name, message):
    write(tmp_path / name)
    with writer("read_within", tmp_path / name, 300) as process:
        (line,) = process.communicate()[1].splitlines()
    (tmp_path / name).unlink()
    assert name in line and message in line


def test_two_processes_save_while_a_third_reads(tmp_path):
    path = tmp_path / "m.grt"
    save_model(*numbered_model(1), path)
    with writer("keep_saving", path, 2) as one, writer("keep_saving", path, 3) as two:
        assert one.stderr.readline() == two.stderr.readline() == "ready\n"
        one.stdin.close()
        two.stdin.close()
        while one.poll() is None or two.poll() is None:
            assert 1 <= number_of(path) <= 5
        assert (one.stderr.read(), two.stderr.read()) == ("", "")
    assert number_of(path) in (2, 3)
    assert len(names_in(tmp_path)) == 2


def test_threads_save_at_once(tmp_path):
    def save_and_read(number):
        save_model(*numbered_model(number % 5), tmp_path / "m.grt")
        return number_of(tmp_path / "m.grt")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_read, range(60))) <= set(range(5))
    assert len(names_in(tmp_path)) == 2
