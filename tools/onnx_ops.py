"""Write the list of supported ops at the end of docs/onnx.md from the code."""

import textwrap
from collections import defaultdict
from pathlib import Path

from graphrt.convert.onnx.registry import all_lowerings

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
MARK = "<!-- python -m tools.onnx_ops writes the rest -->\n"


def page() -> str:
    domains = defaultdict(list)
    for op_type in sorted([*all_lowerings(), "Constant"]):
        domain, _, name = op_type.rpartition(".")
        domains[domain].append(name)
    groups = {f"`{domain}`" if domain else "The standard domain": domains[domain] for domain in sorted(domains)}
    sections = [f"\n### {title}\n\n{textwrap.fill(', '.join(names), 120)}\n" for title, names in groups.items()]
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
