"""Export the cases with Paddle 2 and 3, and compare outputs and gradients on both executors."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from tools import peers
from tools.check.paddle_ops import compare, recorded

parser = argparse.ArgumentParser(prog="python -m tools.check paddle", description=__doc__)
parser.add_argument("-k", default=".", metavar="REGEX", help="only the cases whose name matches")
source = parser.add_mutually_exclusive_group()
source.add_argument("--keep", action="store_true", help="if they pass, keep the small ones for the tests")
source.add_argument("--recorded", action="store_true", help="take the cases that were kept, which needs no Paddle")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    if args.recorded:
        list(recorded.cases(folder))
    for name in () if args.recorded else ("paddle2", "paddle3"):
        subprocess.run([peers.python(name), Path(__file__).with_name("record.py"), folder, args.k], check=True)
    if compare.main(folder, args.k):
        raise SystemExit(1)
    if args.keep:
        recorded.main(folder, args.k)
