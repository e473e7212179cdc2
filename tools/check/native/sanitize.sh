#!/usr/bin/env bash
# The native kernels' random cases under AddressSanitizer and UBSan, with GCC.
# Usage: sanitize.sh PYTHON [CASES [BUILD...]]
# By default it checks each build that this processor can run, and AVX-512's lanes and tiles on one that has only AVX2.
set -euo pipefail
python=$(realpath -s "$1") cases=${2:-2000} folder=build/sanitize
shift $(($# < 2 ? 1 : 2))
PATH=$(dirname "$python"):$PATH
builds=${*:-$("$python" -c 'from graphrt.native import RUNNABLE as b; print(*b, *["wide"] * (b[0] == "avx2"))')}

cmake -S graphrt/native -B $folder -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=g++ \
  -DPython_EXECUTABLE="$python" -DGRAPHRT_BUILDS="${builds// /;}" \
  -DGRAPHRT_FLAGS="-O1;-g1;-fsanitize=address,undefined;-fno-sanitize-recover=all" >/dev/null
cmake --build $folder

for build in $builds; do
  LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" GRAPHRT_ISA=$build \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
    "$python" tools/check/native/with_build.py $folder tests.native.check --cases "$cases"
done
