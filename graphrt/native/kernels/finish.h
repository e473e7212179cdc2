// The first steps of an epilogue, where they are so cheap that a kernel takes them before its sums leave the registers.
#pragma once

#include "base/index.h"

namespace graphrt {

enum class Activation { kNone, kRelu, kClip, kHardSwish };

struct Finish {
  const float* residual = nullptr;  // Added first. It stands at the block's first row, and at its column 0.
  Index residual_stride = 0;
  Activation activation = Activation::kNone;
  float alpha = 0, beta = 0;

  Finish below(Index rows) const {
    return {residual ? residual + rows * residual_stride : nullptr, residual_stride, activation, alpha, beta};
  }
  size_t steps() const { return (residual != nullptr) + (activation != Activation::kNone); }
};

}  // namespace graphrt
