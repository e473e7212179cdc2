import subprocess
import sys
from pathlib import Path

from tools.check.paddle_ops import document


def test_read_text_prints_the_line_that_it_drew(corpus):
    script, text = Path(__file__).parents[3] / "examples" / "read_text.py", "Invoice 2041: total due"
    command = [sys.executable, script, corpus / "paddle" / "ppocr_v4_rec_legacy", "--text", text]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"{text}\n"), result.stderr


def test_the_manual_lists_the_ops_that_the_code_supports():
    assert document.PAGE.read_text() == document.page(), "Run python -m tools.check.paddle_ops.document"
