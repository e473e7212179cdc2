"""Install the Windows wheel from dist/ under Wine, and run the tests that do not depend on Linux.

It needs Debian's wine and wine64. Arguments replace the list of tests, and go to pytest.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tools.wheels import windows

ROOT = Path(__file__).parents[2]
TESTS = ["tests/formats", "tests/native", "tests/runtime", "tests/test_model.py", "tests/convert/onnx"]
# The wheel has no C++ source, and onnxruntime, which judges the others, finds no locale under Wine.
LEFT_OUT = "not (the_source_needs or StringNormalizer or a_text_classifier or the_command_line_takes_strings)"
# pip judges requirements' markers by the system that it runs on, so those for Windows alone are named here.
REQUIREMENTS = ["pytest", "hypothesis", "safetensors", "onnxruntime", "scikit-learn", "skl2onnx", "colorama"]


def install() -> None:
    wheel = max((ROOT / "dist").glob(f"*-cp{windows.TAG}-win_amd64.whl"), key=lambda file: file.stat().st_mtime)
    if (windows.PACKAGES / "pytest").exists():
        windows.install("--no-deps", str(wheel))
    else:
        windows.install(f"{wheel}[convert,train,pictures,text]", *REQUIREMENTS)


def main() -> int:
    install()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)  # Without graphrt/, so that the installed one is tested.
        for part in ("tests", "tools", "programs", "examples", "docs"):
            shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if status := windows.run("-m", "pytest", "-q", "-k", LEFT_OUT, *(sys.argv[1:] or TESTS), cwd=folder):
            return status
        return 0 if sys.argv[1:] else windows.run("examples/digits.py", cwd=folder)  # It fine-tunes, and predicts.


if __name__ == "__main__":
    sys.exit(main())
