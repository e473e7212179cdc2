// Reductions along an axis, and over windows.
#pragma once

#include "kernels/window.h"

namespace graphrt {

enum class Reduction { kSum, kMean, kMax };

// [outer, length, inner] -> [outer, inner]. Long sums are taken in parts, which keeps their error small.
void reduce(const float* x, Folded folded, Reduction reduction, float* y);

// Padding is left out. A mean is divided by the product of one count for each axis: counts[axis][output].
void pool(const Image& x, const Window& window, Reduction reduction, const std::array<const float*, 3>& counts,
          float* y);

}  // namespace graphrt
