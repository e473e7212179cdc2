// Convolutions and products of 8-bit integers. The sums are exact in int32.
#pragma once

#include <vector>

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/window.h"

namespace graphrt {

// Packed weights, a byte each: for each group, panels of kPanel columns, in which a column has a few neighbouring
// terms side by side, as the processor's dot product takes them.
struct Int8Filter {
  // `w` is [groups, outputs, inputs, depth, height, width]. `zeros` and `bias` are null, or have a value for each
  // output.
  Int8Filter(const Tensor& w, Type type, const int32_t* zeros, const int32_t* bias);

  const int8_t* panel(Index group, Index column) const {
    return codes.data<int8_t>() + (group * padded_outputs + column) * padded_depth;
  }

  Index groups, outputs, inputs, depth, padded_outputs, padded_depth;
  enum class Form { kPairs, kQuads, kOctets } form;
  Buffer codes;
  std::vector<int32_t> sums, zeros, bias;  // [groups, padded outputs]. `zeros` is empty if all are 0.

  // The few weights that are too large for OctetDot. They are 0 in `codes`, and are multiplied one by one.
  struct Spill {
    int32_t term;
    int8_t column, weight;
  };
  std::vector<std::vector<Spill>> spills;  // For each group and panel.
  std::span<const Spill> spills_of(Index group, Index column) const {
    return spills[group * ceil_div(outputs, panel_width) + column / panel_width];
  }

 private:
  void pack(const Tensor& w, uint8_t flip);
};

// What becomes of the sums. Unless they are the result, they go on as sums * factors + shifts, through the epilogue.
struct Int8Ending {
  Type type;
  const float *factors, *shifts;  // Null, or a value for each output.
  const Epilogue& epilogue;
  char* y;  // Dense: [batch, *space, channels].
};

// `x` is [batch, channels, *space], and its channels have unit stride. Padding counts as `zero`.
void convolve_int8(const Tensor& x, Type type, int32_t zero, const Window& window, const Int8Filter& filter,
                   const Int8Ending& ending);

struct Quantization {
  float scale, zero;
};

// The uint8 scale and zero point that cover 0 and the range of the dense `x`. A NaN gives a scale of NaN.
Quantization covering(const float* x, Index size);

}  // namespace graphrt
