"""Run a part of `tools.bench` or `tools.check` by its name. Each is a module or a shell script, with any arguments."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(package: str, parts: dict[str, str]) -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name not in parts:
        print(f"usage: python -m {package} NAME [--help | ARGUMENT...]\n")
        for part, command in parts.items():
            print(f"  {part:<14}{_summary(package, command)}")
        return 0 if name in ("-h", "--help") else 2
    target, *fixed = parts[name].split()
    if target.endswith(".sh"):
        start = ["bash", _file(package, target), sys.executable]
    else:
        start = [sys.executable, "-m", f"{package}.{target}"]
    return subprocess.run([*start, *fixed, *arguments], cwd=ROOT).returncode


def _file(package: str, target: str) -> Path:
    folder = ROOT.joinpath(*package.split("."))
    if target.endswith(".sh"):
        return folder / target
    path = folder.joinpath(*target.split("."))
    return path / "__main__.py" if path.is_dir() else path.with_suffix(".py")


def _summary(package: str, command: str) -> str:
    path = _file(package, command.split()[0])
    text = path.read_text()
    about = text.splitlines()[1].lstrip("# ") if path.suffix == ".sh" else ast.get_docstring(ast.parse(text))
    return about.partition("\n")[0]
