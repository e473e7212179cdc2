"""Rewrite the last section of docs/paddle.md, the supported ops, from the table of lowerings."""

import inspect
from pathlib import Path
from types import ModuleType

from graphrt.convert.paddle import lowerings
from graphrt.convert.paddle.registry import PADDLE_LOWERINGS

PAGE = Path(__file__).parents[3] / "docs" / "paddle.md"
HEADING = "## Supported ops\n"


def _row(module: ModuleType) -> str:
    legacy, pir = (
        {op for op, item in table.items() if item.function.__module__ == module.__name__}
        for table in PADDLE_LOWERINGS.values()
    )
    cells = [", ".join(f"`{op}`" for op in sorted(names)) for names in (legacy & pir, legacy - pir, pir - legacy)]
    return f"| {' | '.join([str(module.__doc__).partition('.')[0], *cells])} |\n" if legacy | pir else ""


def page() -> str:
    return (
        f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n"
        f"{len(PADDLE_LOWERINGS['legacy'])} legacy and {len(PADDLE_LOWERINGS['pir'])} PIR op types, "
        "besides inputs, outputs, branches and loops. A PIR op's in-place form, such as `relu_`,\nis read too. "
        "`python -m tools.check.paddle_ops.document` writes this section from the code.\n\n"
        "| family | both formats | legacy name | PIR name |\n| --- | --- | --- | --- |\n"
    ) + "".join(_row(module) for _, module in inspect.getmembers(lowerings, inspect.ismodule))


if __name__ == "__main__":
    PAGE.write_text(page())
