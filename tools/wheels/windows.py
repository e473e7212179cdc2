"""Windows' own Python on Linux, from conda-forge: its headers for cross-compiling, and its interpreter under Wine."""

import os
import subprocess
import sys
from pathlib import Path

VERSION = "{}.{}".format(*sys.version_info)
TAG = VERSION.replace(".", "")
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / f"graphrt-windows-{VERSION}"
PYTHON = HOME / "python"
PACKAGES = PYTHON / "Lib" / "site-packages"

# Wine's own C and C++ runtimes lack functions that NumPy and jaxlib call, so Microsoft's are used.
_RUNTIMES = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1,concrt140"
_WINE = {"WINEPREFIX": str(HOME / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}


def fetch() -> None:
    """It needs micromamba. NumPy comes too, since its headers differ from those for Linux."""
    if not (PACKAGES / "numpy").exists():
        options = ["--prefix", str(PYTHON), "--platform", "win-64", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", "--quiet", "--yes", *options, f"python={VERSION}"], check=True)
        install("numpy")


def install(*requirements: str) -> None:
    options = ["--target", str(PACKAGES), "--platform", "win_amd64", "--only-binary", ":all:", "--no-compile"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", *options, *requirements], check=True
    )


def run(*arguments: str, cwd: Path) -> int:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | _WINE
    if not (HOME / "wine").exists():
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=environment, check=True)
        subprocess.run(["wineserver", "--wait"], env=environment, check=True)
    _add_random_numbers()
    environment["WINEDLLOVERRIDES"] += f";winedbg.exe=d;{_RUNTIMES}=n"
    environment["WINEPATH"] = f"Z:{PYTHON}/Library/bin"
    return subprocess.run(["wine", PYTHON / "python.exe", *arguments], env=environment, cwd=cwd).returncode


def _add_random_numbers() -> None:
    """Libraries that are written in Rust import one function of Windows 10 that Wine 8 lacks."""
    library = HOME / "wine" / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
    if not library.exists():
        (source := HOME / "random.c").write_text(
            "unsigned char SystemFunction036(void*, unsigned);\n"
            "__declspec(dllexport) int ProcessPrng(void* to, unsigned size) { return SystemFunction036(to, size); }\n"
        )
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O2", "-shared"]
        subprocess.run([*compiler, source, "-ladvapi32", "-o", library], check=True)
