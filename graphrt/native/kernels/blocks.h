// Products with 4-bit or 8-bit weights that have a scale for each block of the depth, and stay that small in memory.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/gemm.h"

namespace graphrt {

// A matrix with a row for each output, as panels of kPanel outputs. A panel has the first 32-bit word of each of its
// outputs, then the second, and so on: a vector's lanes are outputs, and no sum ever crosses them.
//
// The words take turns among `planes` such matrices, since memory gives a core more from several places than from one.
class WordPanels {
 public:
  WordPanels() = default;
  // The first `words` of each row of a dense matrix. What it lacks is 0. `planes` divides `words`.
  WordPanels(const Tensor& rows, Index words, Index planes = 1);

  // The panel that starts at `column`; null without a matrix.
  template <class T>
  const T* at(Index column) const {
    return buffer_.data<T>() + column * words_;
  }
  Index plane_size() const { return plane_size_; }

 private:
  Index words_ = 0, plane_size_ = 0;  // Of a row in one plane, and of a whole plane.
  Buffer buffer_;
};

// weight = (code - zero) * scale
struct BlockWeights {
  // Each operand is dense, with a row for each output. `zeros` are floats, or bytes that are packed as the codes are;
  // without them a zero is the middle code. `block` is a multiple of 16.
  BlockWeights(const Tensor& codes, const Tensor& scales, const std::optional<Tensor>& zeros, Index depth, int bits,
               Index block);

  Index depth, columns, block;
  int bits;
  Index step;  // So much of the depth is summed at once. It lies within one block.
  Index steps;
  WordPanels codes, scales, packed_zeros, float_zeros;
};

// y = epilogue(x w + bias). With `rounds`, each block of a row of `x` is first rounded to int8, with a scale of its
// own.
void block_matmul(const Matrix& x, const BlockWeights& w, bool rounds, const float* bias, const Epilogue& epilogue,
                  float* y);

}  // namespace graphrt
