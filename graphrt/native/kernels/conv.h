// Convolutions of channels-last images. Each result is dense: [batch, *space, channels].
#pragma once

#include <vector>

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/window.h"

namespace graphrt {

// Packed weights: for each group a matrix, with a row for each tap and input channel.
struct Filter {
  // `w` is [groups, outputs, inputs, depth, height, width]. `factors`, one for each output, may be null.
  Filter(const Tensor& w, const float* factors, Format format = Format::kFloat32);
  // For weights of that shape which are packed already: `size()` floats, which it does not own.
  Filter(const Dims& shape, const float* packed, Format format = Format::kFloat32);

  Index size() const { return groups * Panels::size(depth, outputs, format); }
  Panels group(Index index) const {
    return {data + index * Panels::size(depth, outputs, format), depth, outputs, format};
  }

  // Outputs and inputs are those of one group. Where a window's pixels must be whole pairs, as those of a picture's
  // three colours are not, the inputs count one more, whose weights are 0.
  Index groups, outputs, inputs, depth;
  bool is_padded;
  Format format;
  float* data;
  Buffer buffer;
};

// `bias` may be null, here and below. For a format that rounds, `x` may be bfloat16. Only a filter of one group takes
// several images.
void convolve(Images x, const Window& window, const Filter& filter, const float* bias, const Epilogue& epilogue,
              float* y);

// A transposed convolution. The outputs that lie alike between the strides, a phase, see the same few taps. So each
// phase is a plain convolution, and no zero is multiplied.
class TransposedFilter {
 public:
  // `w` is as for Filter. Only the kernels, strides and dilations of `window` are read. A format that rounds needs an
  // even number of inputs.
  TransposedFilter(const Tensor& w, const float* factors, const Window& window, Format format = Format::kFloat32);

  // Input i adds its tap t to output i * stride + t * dilation - before.
  void convolve(const Image& x, const Window& window, const float* bias, const Epilogue& epilogue, float* y) const;

 private:
  std::vector<Filter> phases_;
};

// One filter for each channel.
struct Depthwise {
  const float* weights;  // A row of channels for each tap.
  Index pitch;
  const float* bias;
  const Epilogue& epilogue;
};

// A row of the input, with the weights of its first tap.
struct InputRow {
  const float *x, *weights;
};

// What the outputs of one line share.
struct DepthwiseLine {
  std::span<const InputRow> rows;
  Axis axis;
  Index channels, step, pitch;  // Between neighbouring outputs, inputs and taps.
  const float* bias;
  bool is_rounded;  // As an Image is.

  // So many outputs at a time stay in the first cache.
  static Index stretch(Index channels);
  void convolve(Index first, Index last, const Finish& finish, float* y) const;
};

void convolve_depthwise(const Image& x, const Window& window, const Depthwise& layer, float* y);

// The forms of winograd.h, for three taps along an axis: fewer multiplications, for more weights. They turn exact zeros
// into noise and spread a NaN over a tile, so they are only for inner layers.
class WinogradFilter {
 public:
  // Only the kernels and strides of `window` count.
  WinogradFilter(const Filter& filter, const Window& window);

  // With `once`, the weights are transformed for this call alone.
  static bool pays(const Filter& filter, const Window& window, Index batch, bool once = false);
  // Each image has at least 16 channels, and an even number for a filter that rounds.
  void convolve(Images x, const Window& window, const float* bias, const Epilogue& epilogue, float* y) const;

 private:
  Panels point(Index index) const {
    return {buffer_.data() + index * odd_pitch(Panels::size(inputs_, outputs_, format_)), inputs_, outputs_, format_,
            0};
  }

  Index inputs_, outputs_;
  Format format_;
  Buffer buffer_;
};

}  // namespace graphrt
