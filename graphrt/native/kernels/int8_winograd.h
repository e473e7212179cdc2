// Winograd's F(2x2, 3x3) in integers, for processors without a dot product of bytes. Transformed inputs and weights fit
// 16 bits, so the sums are as exact as those of the plain form, for 16 multiplications in place of 36.
#pragma once

#include "kernels/int8.h"

namespace graphrt {

class Int8WinogradFilter {
 public:
  // The arguments are those of Int8Filter. Only the kernels, strides and dilations of `window` count.
  static bool pays(const Tensor& w, const Window& window, Unit unit);
  Int8WinogradFilter(const Tensor& w, Type type, const int32_t* zeros, const int32_t* bias);

  // As `convolve_int8`.
  void convolve(const Tensor& x, Type type, int32_t zero, const Window& window, const Int8Ending& ending) const;

 private:
  class Band;

  // A panel's weights for all the points lie together. In each word are those for two inputs.
  int16_t* panel(Index column, Index point) const;

  Index inputs_, outputs_;
  Buffer weights_;
  std::vector<int32_t> bias_;
};

}  // namespace graphrt
