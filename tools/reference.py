"""Write docs/ops.md and the catalogue of ops. With --snapshot, also record the public API and op signatures."""

import importlib
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import graphrt
from graphrt.convert.onnx.registry import ONNX_LOWERINGS, import_families
from graphrt.ir.schema import SIGNATURES, Signature
from graphrt.kernels.table import KERNELS, Key

ROOT = Path(__file__).parents[1]
INTRODUCTION = """# Ops

What a [program](programs.md) can hold. `python -m tools.reference` writes this page from the code.

Operands come before the semicolon, and attributes after it. `?` marks an optional operand, and `*` any number of them.
A `static` operand decides a shape, a `host` one makes the op run between compiled segments, and of a `shaped` one only
the shape and dtype are read.
"""


def stored_ops() -> dict[str, Signature]:
    """The built-in ops that a file can hold. Those that start with an underscore exist only after the passes."""
    return {name: SIGNATURES[name] for name in sorted(homes()) if not name.startswith("_")}


def homes() -> dict[str, str]:
    """The module of each built-in op, found by importing all that might hold one."""
    for package in ("kernels", "cpu"):
        for path in sorted((ROOT / "graphrt" / package).rglob("[a-z]*.py")):
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    found = {name: table[Key()].function.__module__ for name, table in KERNELS.items() if Key() in table}
    return {name: module for name, module in found.items() if module.startswith("graphrt.")}


def catalogue() -> str:
    families = itertools.groupby(sorted((home, name) for name, home in homes().items()), lambda pair: pair[0])
    return _catalogue("Where each built-in op is defined.", {home: [n for _, n in pairs] for home, pairs in families})


def onnx_catalogue() -> str:
    folder = ROOT / "graphrt" / "convert" / "onnx" / "ops"
    families: dict[str, list[str]] = {path.stem: [] for path in sorted(folder.glob("[a-z]*.py"))}
    import_families(*families)
    for op_type, versions in sorted(ONNX_LOWERINGS.items()):
        (module,) = {version.function.__module__ for version in versions}
        families[module.rpartition(".")[2]].append(op_type)
    return _catalogue("The files in `ops/`, and the ONNX ops that each reads.", families)


def _catalogue(title: str, families: dict[str, list[str]]) -> str:
    lines = [f'"""{title} `python -m tools.reference` writes this file."""\n', "FAMILIES = {"]
    for module, names in families.items():
        rows = textwrap.wrap(" ".join(names), 108, drop_whitespace=False)
        if len(line := f'    "{module}": "{"".join(rows)}",') <= 120:
            lines.append(line)
        else:
            lines += [f'    "{module}": (', *(f'        "{row}"' for row in rows), "    ),"]
    return "\n".join([*lines, "}\n"])


def ops_page() -> str:
    lines, module = [INTRODUCTION], homes().__getitem__
    for family, names in itertools.groupby(sorted(stored_ops(), key=module), module):
        lines += [f"## {': '.join(family.split('.')[2:]).capitalize()}\n", _summary(sys.modules[family]) + "\n"]
        lines += ["| op | notes |", "| --- | --- |"]
        lines += [f"| `{SIGNATURES[name]}` | {_summary(KERNELS[name][Key()].function)} |" for name in names]
        lines.append("")
    return "\n".join(lines)


def _summary(item: Any) -> str:
    return " ".join((item.__doc__ or "").split("\n\n")[0].split()).replace("|", "\\|")


def op_signatures() -> list[str]:
    return [str(signature) for signature in stored_ops().values()]


def public_api() -> Iterator[str]:
    for name in sorted(graphrt.__all__):
        item = getattr(graphrt, name)
        yield name + (_parameters(item) if inspect.isfunction(item) else "")
        if name == "edit":
            yield from (f"edit.{member}{_parameters(getattr(item, member))}" for member in item.__all__)
        for member, value in sorted(vars(item).items()) if name in ("Builder", "Model") else ():
            if member == "__init__" or not member.startswith("_"):
                yield f"{name}.{member}" + (_parameters(value) if inspect.isfunction(value) else "")


def _parameters(function: Any) -> str:
    plain = [item.replace(annotation=item.empty) for item in inspect.signature(function).parameters.values()]
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(plain)))


if __name__ == "__main__":
    (ROOT / "docs" / "ops.md").write_text(ops_page())
    (ROOT / "graphrt" / "ir" / "catalogue.py").write_text(catalogue())
    (ROOT / "graphrt" / "convert" / "onnx" / "catalogue.py").write_text(onnx_catalogue())
    if "--snapshot" in sys.argv:
        for name, lines in [("op_signatures", op_signatures()), ("public_api", public_api())]:
            (ROOT / "tests" / "data" / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
