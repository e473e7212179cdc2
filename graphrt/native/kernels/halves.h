// Casts between float32 and the floats of 16 bits.
#pragma once

#include "kernels/gemm.h"

namespace graphrt {

// Both are dense in the same order. One holds float32, and the other kFloat16 or kBFloat16, as `format` says.
void cast_halves(Format format, const Tensor& x, const Tensor& y);

}  // namespace graphrt
