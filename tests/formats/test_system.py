"""What must hold on every operating system."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphrt
from graphrt.formats import system
from graphrt.formats.durable import write_bytes
from graphrt.formats.reading import reading
from tests.formats.samples import names_in
from tests.processes import python


def test_a_checkpoint_is_replaced_while_its_mapped_tensors_live(tmp_path):
    graphrt.save_combine({"w": np.arange(4096)}, path := tmp_path / "weights")
    old = graphrt.load_combine(path, mmap=True)["w"]
    graphrt.save_combine({"w": old + 1}, path)
    assert not old.flags.writeable
    assert (old[-1], graphrt.load_combine(path)["w"][-1]) == (4095, 4096)


def test_a_reader_keeps_the_old_file_and_does_not_fail_a_save(tmp_path):
    write_bytes(path := tmp_path / "f", b"old")
    with ThreadPoolExecutor(1) as pool:
        with reading(path) as file:
            saving = pool.submit(write_bytes, path, b"new")
            threading.Event().wait(0.2)
            assert file.read() == b"old"
        saving.result()
    assert (names_in(tmp_path), path.read_bytes()) == (["f"], b"new")


@pytest.mark.skipif(sys.platform != "win32", reason="Only Windows lets a reader forbid it")
def test_a_file_that_another_program_holds_is_left_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_PATIENCE", 0.1)
    write_bytes(path := tmp_path / "f", b"old")
    with path.open("rb"), pytest.raises(graphrt.GraphrtError, match="Close that program"):
        write_bytes(path, b"new")
    assert (names_in(tmp_path), path.read_bytes()) == (["f"], b"old")


def test_a_dead_writer_leaves_no_lock_and_its_draft_is_removed(tmp_path):
    python(f"""
        import os, pathlib
        from graphrt.formats import durable, system
        folder = pathlib.Path({str(tmp_path)!r})
        with durable.writing(folder / "f"), system.folder_lock(folder):
            os._exit(0)
    """)
    assert len(names_in(tmp_path)) == 1
    with system.folder_lock(tmp_path) as locked:
        write_bytes(tmp_path / "f", b"1")
    assert locked and names_in(tmp_path) == ["f"]


def test_the_folder_lock_keeps_other_threads_out(tmp_path):
    inside = []

    def enter(_):
        with system.folder_lock(tmp_path):
            inside.append(1)
            threading.Event().wait(0.01)
            return len(inside) * inside.pop()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(enter, range(12))) == {1}


def test_a_positioned_read_leaves_the_files_position(tmp_path):
    write_bytes(tmp_path / "f", bytes(range(256)) * 100)
    with reading(tmp_path / "f") as file:
        first, room = file.read(3), memoryview(bytearray(4))
        assert system.read_at(file, 25598, room) == 2 and room[:2] == bytes([254, 255])
        assert first + file.read() == bytes(range(256)) * 100
