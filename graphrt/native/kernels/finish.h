// The first steps of an epilogue, which a kernel takes on a few sums at a time, before it stores them.
#pragma once

#include "base/index.h"

namespace graphrt {

struct Step;

// Any but kOther is so cheap that the sums stay in their registers. That one is faster on a whole block of floats, so
// a Finish takes it only for a result that is rounded.
enum class Activation { kNone, kRelu, kClip, kHardSwish, kOther };

// Its pointers stand at a block's first row, and at column 0.
struct Finish {
  const char* residual = nullptr;  // Added first.
  Index residual_size = 4;         // Of an element: float32 or bfloat16.
  Index residual_stride = 0;       // In bytes.
  Activation activation = Activation::kNone;
  float alpha = 0, beta = 0;
  const Step* step = nullptr;   // The activation's.
  uint16_t* rounded = nullptr;  // If not null, the result goes here as bfloat16, and no floats are stored.
  Index rounded_stride = 0;

  Finish from(Index row, Index column = 0) const {
    Finish moved = *this;
    if (residual) moved.residual += row * residual_stride + column * residual_size;
    if (rounded) moved.rounded += row * rounded_stride + column;
    return moved;
  }
  size_t steps() const { return (residual != nullptr) + (activation != Activation::kNone); }
};

// For a step that has no operand.
void apply_in_place(const Step& step, float* values, Index count);

}  // namespace graphrt
