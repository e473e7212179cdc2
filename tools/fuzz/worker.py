"""Fuzz one parser: python -m tools.fuzz.worker PARSER FOLDER [LIBFUZZER_FLAG...]. The process ends inside libFuzzer."""

import os
import resource
import sys
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris
import xxhash

with atheris.instrument_imports(include=["graphrt"], exclude=["graphrt.kernels"]):
    from graphrt.convert.onnx.registry import all_lowerings
    from tools.fuzz.parsers import accepts

    all_lowerings()  # They are imported on demand, which would be too late for their coverage to count.

from tools.fuzz.mutations import MUTATIONS, SEALS
from tools.fuzz.seeds import seeds

MEMORY_MB = 2048
MAX_BYTES = 16_384
SECONDS_FOR_ONE_FILE = 30

parser, folder = sys.argv[1], Path(sys.argv[2])
corpus, findings, current = folder / "corpus", folder / "findings", folder / f"input-{os.getpid()}"
seen: set[tuple[object, ...]] = set()


def try_one(data: bytes) -> None:
    """Keep one file for each kind of exception at each line, and go on, so that one run finds them all."""
    current.write_bytes(data)
    try:
        accepts(parser, current)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = ([frame for frame in frames if f"{os.sep}graphrt{os.sep}" in frame.filename] or frames)[-1]
        if (key := (type(error), where.filename, where.lineno)) not in seen:
            seen.add(key)
            path = findings / f"{type(error).__name__}-{Path(where.filename).stem}-{where.lineno}"
            path.write_bytes(data)
            print(f"Finding: {path}", "".join(traceback.format_exception(error, limit=-6)), sep="\n", file=sys.stderr)
    finally:
        current.unlink()


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    rng, changed = Random(seed), data
    if parser in MUTATIONS and rng.random() < 0.8:
        with suppress(Exception):  # The file may not decode, and a field may not take the value.
            for _ in range(rng.choice([1, 1, 2, 4])):
                changed = MUTATIONS[parser](changed, rng)
    if changed == data:
        changed = atheris.Mutate(data, max_size)
    if parser in SEALS and rng.random() < 0.95:
        with suppress(Exception):
            changed = SEALS[parser](changed)
    return changed[:max_size]


def main() -> None:
    findings.mkdir(parents=True, exist_ok=True)
    if not corpus.exists():
        files = [data for data in seeds(parser) if len(data) <= MAX_BYTES]
        corpus.mkdir()
        for data in files:
            (corpus / xxhash.xxh3_64_hexdigest(data)).write_bytes(data)
    warnings.simplefilter("error", RuntimeWarning)  # A message is all that a user should get.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MB << 20, MEMORY_MB << 20))
    flags = [f"-rss_limit_mb={MEMORY_MB}", f"-max_len={MAX_BYTES}", f"-timeout={SECONDS_FOR_ONE_FILE}"]
    flags += [f"-artifact_prefix={findings}/", f"-report_slow_units={SECONDS_FOR_ONE_FILE}", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], str(corpus), *flags, *sys.argv[3:]], try_one, custom_mutator=mutate)
    atheris.Fuzz()


main()
