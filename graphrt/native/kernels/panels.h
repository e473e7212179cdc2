// The shape of the product's tiles and panels in this build. Only kernels see it as constants.
#pragma once

#include "base/halves.h"
#include "kernels/gemm.h"

namespace graphrt {

// A tile of C stays in registers: kTileRows rows, by so many vectors.
constexpr Index kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kTileVectors * kLanes;

// Start to fetch `bytes` of each of a few rows, which are `stride` bytes apart, after `skipped` ones.
INLINE void prefetch_rows(const void* first, Index stride, Index rows, Index bytes, Index skipped = 0) {
  for (Index row = skipped; row < skipped + rows; row++) {
    for (Index at = 0; at < bytes; at += 64) prefetch(reinterpret_cast<uintptr_t>(first) + row * stride + at);
  }
}

Vec widened_vector_at(const Panels& panels, Index row, Index column, Index lane);

// The vector that starts `lane` columns into a panel, as floats.
INLINE Vec vector_at(const Panels& panels, Index row, Index column, Index lane) {
  if (panels.format == Format::kFloat32) return load(panels.at(row, column) + lane);
  if (!rounds(panels.format)) return widened_vector_at(panels, row, column, lane);
  const BitsVec both = bits_of(load(panels.at(row - row % 2, column) + lane));
  return from_bits(row % 2 ? both & 0xFFFF0000u : both << 16);
}

}  // namespace graphrt
