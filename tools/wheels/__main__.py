"""Build into dist/ the wheels that this machine can, for this version of Python."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.wheels import windows

ROOT = Path(__file__).parents[2]
DIST = ROOT / "dist"
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def build(name: str, folder: Path | str, settings: dict[str, object], **environment: str) -> None:
    options = [f"-C{key}={value}" for key, value in {"build-dir": f"build/wheel-{name}", **settings}.items()]
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", *options]
    subprocess.run([*command, "--wheel-dir", folder, ROOT], env=ENVIRONMENT | environment, check=True)


def for_this_system() -> None:
    """On Linux, auditwheel finds the oldest manylinux that the result runs on."""
    if sys.platform != "linux":
        return build("host", DIST, {})
    with tempfile.TemporaryDirectory() as folder:
        build("host", folder, {})
        repair = [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", DIST, *Path(folder).iterdir()]
        subprocess.run(repair, env=ENVIRONMENT, check=True)


def for_windows() -> None:
    windows.fetch()
    suffix = f".cp{windows.TAG}-win_amd64.pyd"
    definitions = {
        "NB_SUFFIX": suffix,
        "CMAKE_SYSTEM_NAME": "Windows",
        "CMAKE_SYSTEM_PROCESSOR": "AMD64",
        "GRAPHRT_ZIG_TARGET": "x86_64-windows-gnu",
        "Python_INCLUDE_DIR": windows.PYTHON / "include",
        "Python_LIBRARY": windows.PYTHON / "libs" / f"python{windows.TAG}.lib",
        "Python_NumPy_INCLUDE_DIR": windows.PACKAGES / "numpy" / "_core" / "include",
    }
    settings = {f"cmake.define.{name}": value for name, value in definitions.items()} | {"install.strip": "false"}
    build("windows", DIST, settings, _PYTHON_HOST_PLATFORM="win-amd64", SETUPTOOLS_EXT_SUFFIX=suffix)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheels", description=__doc__)
    parser.add_argument("--only", choices=["host", "windows"])
    only = parser.parse_args().only
    if only != "windows":
        for_this_system()
    if only == "windows" or (not only and sys.platform == "linux" and shutil.which("micromamba")):
        for_windows()
    elif not only and sys.platform == "linux":
        print("No wheel for Windows: fetching its Python's headers needs micromamba.")
    print(*sorted(DIST.glob("*.whl")), sep="\n")


if __name__ == "__main__":
    main()
