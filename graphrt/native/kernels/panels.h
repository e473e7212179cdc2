// The shape of the product's tiles and panels in this build. Only kernels see it as constants.
#pragma once

#include "base/simd.h"
#include "kernels/gemm.h"

namespace graphrt {

// A tile of C stays in registers: kTileRows rows, by so many vectors.
constexpr Index kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kTileVectors * kLanes;

// Start to fetch `bytes` of each of a few rows, which are `stride` bytes apart.
INLINE void prefetch_rows(const void* first, Index stride, Index rows, Index bytes) {
  for (Index row = 0; row < rows; row++) {
    for (Index at = 0; at < bytes; at += 64)
      __builtin_prefetch(static_cast<const char*>(first) + row * stride + at, 0, 2);
  }
}

// The vector that starts `lane` columns into a panel, as floats.
Vec vector_at(const Panels& panels, Index row, Index column, Index lane);

}  // namespace graphrt
