"""The recorded cases that the repository keeps, one archive each, so that tests need no Paddle."""

import io
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

ARCHIVES = Path(__file__).parents[3] / "tests" / "data" / "paddle" / "recorded"
MAX_BYTES = 600 << 10  # Of a case that is stored, before compression.
MAX_RERUN_BYTES = 16 << 10  # A second run is kept for the other branches that it takes, which small cases have.


def names() -> list[str]:
    return sorted(path.name.removesuffix(".tar.xz") for path in ARCHIVES.glob("*.tar.xz"))


def unpack(name: str, root: Path) -> Path:
    """The case's folder, below `root`: a model, `io_N.npz` and perhaps `grad.npz`."""
    folder = Path(root, name)
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        for member in archive:
            (folder / Path(member.name).name).write_bytes(archive.extractfile(member).read())
    return folder


def cases(root: Path) -> Iterator[Path]:
    """Every case's folder, below `root`."""
    return (unpack(name, root) for name in names())


def store(folder: Path) -> None:
    """Without times or owners, so that the same files give the same archive."""
    with tarfile.open(ARCHIVES / f"{folder.name}.tar.xz", "w:xz", format=tarfile.USTAR_FORMAT) as archive:
        for path in sorted(folder.iterdir()):
            if path.suffix != ".info" and (path.name != "io_1.npz" or path.stat().st_size <= MAX_RERUN_BYTES):
                member = tarfile.TarInfo(path.name)
                member.size = path.stat().st_size
                archive.addfile(member, io.BytesIO(path.read_bytes()))


def main(root: str, pattern: str = ".") -> None:
    ARCHIVES.mkdir(exist_ok=True)
    for folder in sorted(path.parent for path in Path(root).glob("*/io_0.npz")):
        if re.search(pattern, folder.name) and sum(path.stat().st_size for path in folder.iterdir()) <= MAX_BYTES:
            store(folder)
