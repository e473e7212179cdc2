// The shape of the product's tiles and panels in this build. Only kernels see it as constants.
#pragma once

#include "base/simd.h"
#include "kernels/gemm.h"

namespace graphrt {

// A tile of C stays in registers: kTileRows rows, by so many vectors.
constexpr Index kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kTileVectors * kLanes;

// The vector that starts `lane` columns into a panel, in any format but pairs.
Vec vector_at(const Panels& panels, Index row, Index column, Index lane);

}  // namespace graphrt
