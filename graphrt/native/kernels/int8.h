// Convolutions and products of 8-bit integers. The sums are exact in int32.
#pragma once

#include <vector>

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/int8_grouping.h"
#include "kernels/units.h"
#include "kernels/window.h"

namespace graphrt {

// Packed weights, a byte each: for each group, panels of kPanel columns, in which a column has a few neighbouring
// terms side by side, as the processor's dot product takes them.
struct Int8Filter {
  // `w` is [groups, outputs, inputs, depth, height, width]. `zeros` and `bias` are null, or have a value for each
  // output.
  Int8Filter(const Tensor& w, Type type, const int32_t* zeros, const int32_t* bias, Unit unit);

  const int8_t* panel(Index group, Index column) const {
    return codes.data<int8_t>() + (group * padded_outputs + column) * padded_depth;
  }

  Index groups, outputs, inputs, depth;
  enum class Form { kPairs, kQuads, kShorts, kTiles } form;
  Index padded_outputs, padded_depth;
  Buffer codes;
  std::vector<int32_t> sums, zeros, bias;  // [groups, padded outputs]. `zeros` is empty if all are 0.

  std::vector<Grouping> groupings;  // For each group and panel. They are empty but for kShorts.
  const Grouping& grouping_of(Index group, Index column) const {
    return groupings[group * ceil_div(outputs, panel_width) + column / panel_width];
  }

 private:
  void pack(const Tensor& w, uint8_t flip);
};

// The sums for a part of the result, from `row` and `column` on. Their rows have room for whole vectors.
struct Int8Sums {
  static constexpr Index kMostColumns = 128;  // So many are finished at a time, while they are in the first cache.

  int32_t* data;
  Index stride, row, rows, column, columns;
};

// What becomes of the sums. Unless they are the result, they go on as sums * factors + shifts, through the epilogue.
struct Int8Ending {
  Int8Ending(Type type, const float* factors, const float* shifts, const Epilogue& epilogue, char* y);

  Type type;
  const float *factors, *shifts;  // Null, or a value for each output.
  Epilogue epilogue;
  char* y;  // Dense: [batch, *space, channels].

  // This may overwrite the sums.
  void finish(const Int8Sums& sums, Index channels) const;
};

// `x` is [batch, channels, *space], and its channels have unit stride. Padding counts as `zero`.
void convolve_int8(const Tensor& x, Type type, int32_t zero, const Window& window, const Int8Filter& filter,
                   const Int8Ending& ending);

struct Quantization {
  float scale, zero;
};

// The dense `x` as uint8 `codes`, whose scale and zero point cover 0 and its range. A NaN gives a scale of NaN.
Quantization quantize_dynamically(const float* x, Index size, char* codes);

}  // namespace graphrt
