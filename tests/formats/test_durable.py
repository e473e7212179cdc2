import os
import stat

import pytest

from graphrt.errors import GraphrtError
from graphrt.formats.durable import write_bytes, writing
from tests.formats.samples import names_in


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.posix
def test_a_new_file_has_normal_permissions_and_an_old_one_keeps_its_own(tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    write_bytes(tmp_path / "f", b"1")
    assert mode(tmp_path / "f") == mode(tmp_path / "plain")
    (tmp_path / "f").chmod(0o640)
    write_bytes(tmp_path / "f", b"2")
    assert (mode(tmp_path / "f"), (tmp_path / "f").read_bytes()) == (0o640, b"2")


@pytest.mark.posix
def test_the_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    steps, replace = [], os.replace

    def fsync(descriptor):
        status = os.fstat(descriptor)
        steps.append("folder" if stat.S_ISDIR(status.st_mode) else f"{status.st_size} bytes")

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "replace", lambda *paths: (steps.append("rename"), replace(*paths)))
    write_bytes(tmp_path / "f", b"abc")
    assert steps == ["3 bytes", "rename", "folder"]


def test_an_interrupt_leaves_the_old_file_and_nothing_else(tmp_path):
    write_bytes(tmp_path / "f", b"old")
    with pytest.raises(KeyboardInterrupt), writing(tmp_path / "f") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (names_in(tmp_path), (tmp_path / "f").read_bytes()) == (["f"], b"old")


def test_a_draft_in_progress_is_not_taken_for_abandoned(tmp_path):
    with writing(tmp_path / "f") as file:
        write_bytes(tmp_path / "f", b"quick")
        file.write(b"slow")
    assert (names_in(tmp_path), (tmp_path / "f").read_bytes()) == (["f"], b"slow")


@pytest.mark.posix
def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to("f")
    write_bytes(tmp_path / "link", b"1")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "f").read_bytes() == b"1"


def test_the_longest_name_works(tmp_path):
    write_bytes(tmp_path / ("é" * 127), b"1")
    assert names_in(tmp_path) == ["é" * 127]


@pytest.mark.parametrize(
    ("name", "message"), [("absent/f", "Create its folder"), (".", "is a folder"), ("a\0", "a path")]
)
def test_a_bad_destination_is_named(tmp_path, name, message):
    with pytest.raises(GraphrtError, match=message):
        write_bytes(f"{tmp_path}/{name}", b"1")
    assert names_in(tmp_path) == []


@pytest.mark.posix
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(GraphrtError, match="pipe"):
        write_bytes(tmp_path / "pipe", b"1")
    assert names_in(tmp_path) == ["pipe"]


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    write_bytes(tmp_path / "f", b"old")
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # Root may write to anything.
    with pytest.raises(GraphrtError, match="read-only"):
        write_bytes(tmp_path / "f", b"new")
