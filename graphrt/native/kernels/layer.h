// A convolution, its transpose and the gradient of its weights, for weights that may change from call to call, and then
// are packed each time. A product with a matrix is the case of no spatial dims.
#pragma once

#include "kernels/conv.h"

namespace graphrt {

// The window slides over the `source` image, and each of its places is a pixel of the `target`. Both are dense and
// channels-last. Either may be bfloat16 in a layer of one group that rounds, but for a source that is a result of
// `convolve_transposed` with strides.
struct Layer {
  Index batch;
  Window window;
  Tensor w;                       // [groups, target channels, source channels, depth, height, width]
  bool inner;                     // Whether Winograd's form is allowed.
  Format format;                  // That of the products, in both directions.
  const float* packed = nullptr;  // A Filter's data, with the factors in it. `convolve` then reads no other weights.

  Index taps() const { return w.shape[3] * w.shape[4] * w.shape[5]; }
  bool is_depthwise() const { return w.shape[0] > 1 && w.shape[1] == 1 && w.shape[2] == 1; }
  Image source(Values values) const;
  Image target(Values values) const;

  // `factors`, one for each channel of the target, scale the weights. They and `bias` may be null.
  void convolve(Values source, const float* factors, const float* bias, const Epilogue& epilogue, float* target) const;
  void convolve_transposed(Values target, const float* factors, const float* bias, const Epilogue& epilogue,
                           float* source) const;

  // The gradients of sum(convolve(source) * target) for the weights, which must be dense, and for the factors. Either
  // result may be null.
  void weight_gradients(Values source, Values target, const float* factors, float* for_weights,
                        float* for_factors) const;
};

}  // namespace graphrt
