#!/usr/bin/env bash
# The native kernels' random cases on the NEON build, under qemu-user.
# Usage: neon.sh PYTHON [CASES]
# For Debian on x86-64, with a PYTHON of the same minor version as Debian's. It installs the cross compiler and qemu,
# and unpacks Debian's Python for Arm, and the Arm wheels of graphrt's dependencies, into build/neon.
set -euo pipefail
python=$(realpath -s "$1") cases=${2:-210} folder=$PWD/build/neon
PATH=$(dirname "$python"):$PATH
root=$folder/root version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')

if ! hash qemu-aarch64 aarch64-linux-gnu-g++ 2>/dev/null; then
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  $sudo apt-get -qq update
  $sudo apt-get -qq install --no-install-recommends qemu-user g++-aarch64-linux-gnu
fi

if [ ! -e "$root/complete" ]; then
  mkdir -p "$folder"/apt/{lists,archives}/partial "$root"
  arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$folder/apt" \
      -o Dir::State::status=/dev/null -o Dir::Cache="$folder/apt" -o Debug::NoLocking=1 "$@"
  }
  arm_apt update
  arm_apt install --download-only --no-install-recommends "python$version" libstdc++6
  for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done
  "$python" -m pip install --quiet --no-warn-conflicts --target "$root/wheels" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    $("$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])')
  touch "$root/complete"
fi

# This machine's Python headers serve, as both systems are 64-bit little-endian Linux.
cmake -S graphrt/native -B "$folder/build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DGRAPHRT_BUILDS=neon \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_EXECUTABLE="$python" >/dev/null
cmake --build "$folder/build"

PYTHONHOME=$root/usr PYTHONPATH=$root/wheels qemu-aarch64 -L "$root" "$root/usr/bin/python$version" \
  tools/check/native/with_build.py "$folder/build" tests.native.check --cases "$cases"
