"""Fuzz the parsers with atheris, under a memory cap: `make fuzz`.

A finding is a file on which a parser crashes, hangs, runs out of memory or raises anything but a GraphrtError. Once it
is fixed, move it to tests/data/fuzz/PARSER/, where the tests replay it.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tools.fuzz.parsers import PARSERS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("parsers", nargs="*", metavar="PARSER", help=f"of {', '.join(PARSERS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=600, help="for each parser (default: 600)")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for corpora, logs and findings")
    args = parser.parse_args()
    if unknown := set(args.parsers) - set(PARSERS):
        parser.error(f"there is no parser {min(unknown)!r}")
    clean = [fuzz(name, args.folder / name, args.seconds) for name in args.parsers or PARSERS]
    sys.exit(not all(clean))


def fuzz(name: str, folder: Path, seconds: int) -> bool:
    """The corpus stays, so a later run goes on from this one. The old findings are tried again first."""
    findings, earlier, log = folder / "findings", folder / "earlier", folder / "log.txt"
    earlier.mkdir(parents=True, exist_ok=True)
    for path in findings.glob("*"):
        shutil.move(path, earlier / path.name)
    command = [sys.executable, "-m", "tools.fuzz.worker", name, folder, earlier, f"-max_total_time={seconds}"]
    with log.open("wb") as file:
        status = subprocess.run(command, stdout=file, stderr=file).returncode
    text, found = log.read_text(errors="replace"), sorted(findings.glob("*"))
    runs, edges = (re.findall(pattern, text) or [0] for pattern in (r"executed_units: (\d+)", r"cov: (\d+)"))
    outcome = f"{len(found)} findings" if found or not status else f"the fuzzer failed with status {status}"
    print(f"{name}: {int(runs[-1]):,} files, {int(edges[-1]):,} edges, {outcome}; see {log}", flush=True)
    for path in found:
        print(f"  {path}", flush=True)
    return not (found or status)


main()
