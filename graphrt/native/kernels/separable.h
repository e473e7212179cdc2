// A depthwise convolution of an image together with the layers on either side of it, so that their wide tensors never
// leave the cache. Each thread goes down a band of lines, and keeps a ring of the few input rows that a line sees.
#pragma once

#include "kernels/conv.h"

namespace graphrt {

// A convolution of 1x1.
struct Pointwise {
  Panels weights;
  const float* bias;
  const Epilogue& epilogue;
};

struct Separable {
  Tensor x;                     // [batch, channels, height, width], whose channels have unit stride.
  Type type;                    // Codes need `first_steps`, and bfloat16 cannot have them.
  const Pointwise* before;      // Any of the pointers may be null. The epilogues ahead of the last have no operands.
  const Epilogue* first_steps;  // In place of `before`: steps for `x`, such as the one that dequantises it.
  Window window;
  Index channels;
  Depthwise depthwise;
  const Pointwise* after;
  Type result;  // Codes only without `after`, and if the last step gives them.

  // Whether this is faster than one layer at a time, with those products, and with codes at either end.
  static bool pays(Index batch, const Window& window, Index channels, bool before, bool after, bool codes);

  // A pitch for so many channels at which neighbouring pixels, or taps, do not crowd a few sets of the cache.
  static Index pitch_for(Index channels) { return channels % 64 ? channels : channels + 16; }

  Index pixels() const { return Line::count(window, x.shape[0]) * window[2].count; }
  void convolve(char* y) const;
};

}  // namespace graphrt
