import io
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import graphrt
from graphrt.cli import COMMANDS, _parser, devices, terminal

ROOT = Path(__file__).parents[2]


def test_help_needs_neither_jax_nor_numpy():
    code = """if True:
        import runpy, sys
        sys.modules.update(dict.fromkeys(["jax", "numpy"]))
        runpy.run_module("graphrt")
    """
    result = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True)
    assert re.findall(r"^    (\w+)", result.stdout, re.MULTILINE) == list(COMMANDS)


def test_the_convert_tool_is_the_same_command(tmp_path):
    command = [sys.executable, ROOT / "tools/convert", ROOT / "tests/data/paddle/mlp_pir", "-o", "m.grt"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert graphrt.load(tmp_path / "m.grt").program == graphrt.load(ROOT / "tests/data/paddle/mlp_pir").program
    assert os.access(ROOT / "tools/convert", os.X_OK)


def test_a_reader_that_leaves_early_gets_no_complaint():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "graphrt", "kernels"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_option(cli, command):
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    for short, flag in re.findall(r"^  (?:(-\w)[^\n]*?, )?(--[\w-]+)", cli(f"{command} --help").out, re.MULTILINE):
        assert f"{flag} " in manual or f"{flag}`" in manual or (short and f"`{short}" in manual)


def test_the_manuals_commands_parse():
    lines = re.findall(r"^\$ graphrt ([^|#\n]+)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)
    assert {_parser().parse_args(line.split()).command.__name__.rpartition(".")[2] for line in lines} > {
        "run",
        "export",
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("convert dense.grt", "required: -o/--output. See `graphrt convert --help`"),
        ("run dense.grt --shape x=a,b", "not a name with sizes"),
        ("run dense.grt --random --seed -1", "not a whole number"),
        ("run dense.grt --random --device tpu", "'tpu'"),
        ("run dense.grt --random --precision int8", "not supported"),
        ("run dnese.grt", "Did you mean dense.grt?"),
        ("inspect 'a\x1b[2J'", r"a\x1b[2J does not exist"),
        ("kernels sofmax", "Did you mean 'softmax'?"),
        ("profile dense.grt --runs 0", "at least one run"),
    ],
)
def test_an_error_is_one_message_on_stderr(cli, line, message):
    assert cli(line, error=message).out == ""


def test_a_warning_is_one_line(cli, monkeypatch):
    monkeypatch.setattr(devices, "run", lambda args: warnings.warn("mind \x1b", stacklevel=1))
    assert cli("devices").err == "graphrt: warning: mind \\x1b\n"


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    terminal.show("é \udcff")
    assert stream.buffer.getvalue() == b"\\xe9 \\udcff\n"


def test_a_terminal_is_shown_progress_that_is_then_wiped(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: True
    with pytest.raises(KeyError), terminal.progress("Working"):
        raise KeyError
    assert re.fullmatch(r"(\r\x1b\[KWorking\.\.\. \d+ s)+\r\x1b\[K", stream.getvalue())
