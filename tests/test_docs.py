"""Run the manual's Python, page by page, and follow its links."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    blocks = re.findall(r"^(<!-- not run: .+ -->\n)?```python\n((?:.*\n)*?)```", page.read_text(), re.MULTILINE)
    return "\n".join(code for not_run, code in blocks if not not_run)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    if "import torch" in code_of(page) and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    for folder in ("programs", "tests/data"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "page.py").write_text(code_of(page))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
