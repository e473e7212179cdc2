#!/usr/bin/env bash
# The thread pool and the memory pool under ThreadSanitizer, with several callers at once.
# Usage: threads.sh PYTHON [ROUNDS]
set -euo pipefail
mkdir -p build
g++ -std=c++20 -O1 -g -fsanitize=thread -Wall -Wextra -pthread -Igraphrt/native -o build/pools \
  tools/check/native/pools.cc graphrt/native/base/{threads,memory,system}.cc
TSAN_OPTIONS=halt_on_error=1 build/pools "${2:-2000}"
