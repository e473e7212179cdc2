// How a kernel takes the steps of a Finish.
#pragma once

#include "kernels/finish.h"
#include "kernels/functions.h"

namespace graphrt {

template <int kRows, int kVectors>
INLINE void activate(Vec (&sums)[kRows][kVectors], const Finish& finish) {
  const auto each = [&](auto function) ALWAYS {
    UNROLL
    for (int i = 0; i < kRows * kVectors; i++)
      sums[i / kVectors][i % kVectors] = function(sums[i / kVectors][i % kVectors]);
  };
  const float alpha = finish.alpha, beta = finish.beta;
  if (finish.activation == Activation::kNone) return;
  if (finish.activation == Activation::kRelu) return each([](Vec x) { return relu(x); });
  if (finish.activation == Activation::kClip) return each([=](Vec x) { return clamp(x, alpha, beta); });
  each([=](Vec x) { return hard_swish(x, alpha, beta); });
}

// Finish and store the first `count` of some neighbouring pixels, for `lanes` channels from `channel` on.
template <int kPixels>
INLINE void finish_pixels(Vec (&sums)[1][kPixels], const Finish& finish, Index count, Index channel, Index lanes,
                          float* y, Index stride) {
  if (finish.residual) {
    UNROLL
    for (int i = 0; i < kPixels; i++) {
      if (i < count) sums[0][i] += load(finish.residual + i * finish.residual_stride + channel, lanes);
    }
  }
  activate(sums, finish);
  UNROLL
  for (int i = 0; i < kPixels; i++) {
    if (i < count) store(y + i * stride + channel, sums[0][i], lanes);
  }
}

}  // namespace graphrt
