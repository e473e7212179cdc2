// How a kernel takes the steps of a Finish.
#pragma once

#include "kernels/dot.h"
#include "kernels/finish.h"
#include "kernels/functions.h"

namespace graphrt {

template <int kRows, int kVectors>
INLINE void activate(Vec (&sums)[kRows][kVectors], const Finish& finish) {
  const auto each = [&](auto function) ALWAYS {
    UNROLL
    for (int i = 0; i < kRows * kVectors; i++)
      sums[i / kVectors][i % kVectors] = function(sums[i / kVectors][i % kVectors], i);
  };
  const float alpha = finish.alpha, beta = finish.beta;
  if (finish.activation == Activation::kNone) return;
  if (finish.activation == Activation::kRelu) return each([](Vec x, int) { return relu(x); });
  if (finish.activation == Activation::kClip) return each([=](Vec x, int) { return clamp(x, alpha, beta); });
  if (finish.activation == Activation::kHardSwish) return each([=](Vec x, int) { return hard_swish(x, alpha, beta); });
  Vec spilled[kRows * kVectors];
  each([&](Vec x, int i) { return spilled[i] = x; });
  apply_in_place(*finish.step, reinterpret_cast<float*>(spilled), kRows * kVectors * kLanes);
  each([&](Vec, int i) { return spilled[i]; });
}

// Finish and store the first `count` of some neighbouring pixels, for `lanes` channels from `channel` on.
template <int kPixels>
INLINE void finish_pixels(Vec (&sums)[1][kPixels], const Finish& finish, Index count, Index channel, Index lanes,
                          float* y, Index stride) {
  const auto each = [&](auto visit) ALWAYS {
    UNROLL
    for (int i = 0; i < kPixels; i++) {
      if (i < count) visit(sums[0][i], i);
    }
  };
  const auto add_residual = [&](auto is_rounded) ALWAYS {
    each([&, from = finish.residual, pitch = finish.residual_stride](Vec& sum, int i) ALWAYS {
      sum += load_values<is_rounded>(reinterpret_cast<const float*>(from + i * pitch), channel, lanes);
    });
  };
  if (finish.residual) finish.residual_size == 4 ? add_residual(std::false_type()) : add_residual(std::true_type());
  activate(sums, finish);
  if (!finish.rounded) return each([=](Vec sum, int i) ALWAYS { store(y + i * stride + channel, sum, lanes); });
  each([to = finish.rounded + channel, pitch = finish.rounded_stride, lanes](Vec sum, int i)
           ALWAYS { store_halves(to + i * pitch, BFloatDot::narrow(sum), lanes); });
}

}  // namespace graphrt
