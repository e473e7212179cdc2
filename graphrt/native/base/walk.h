// Visit several tensors of one shape together, in blocks of rows and columns, on all threads.
#pragma once

#include <array>
#include <span>

#include "base/tensor.h"
#include "base/threads.h"

namespace graphrt {

constexpr int kMostTensors = 12;

class Walk {
 public:
  using Offsets = std::array<Index, kMostTensors>;

  // The columns are the innermost axis of `order`. Axes merge wherever all the tensors' strides allow it.
  Walk(const Order& order, std::span<const Tensor> tensors) : count_(static_cast<int>(tensors.size())) {
    check_room(count_, kMostTensors);
    for (int i = order.rank() - 1; i >= 0; i--) {
      const Index axis = order[i], size = tensors[0].shape[axis];
      if (size == 1) continue;
      bool merges = rank_ > 0;
      for (int t = 0; t < count_ && merges; t++) {
        merges = tensors[t].strides[axis] == strides_[rank_ - 1][t] * sizes_[rank_ - 1];
      }
      if (merges) {
        sizes_[rank_ - 1] *= size;
      } else {
        for (int t = 0; t < count_; t++) strides_[rank_][t] = tensors[t].strides[axis];
        sizes_[rank_++] = size;
      }
    }
    for (; rank_ < 2; rank_++) sizes_[rank_] = 1, strides_[rank_].fill(0);
  }

  Index column_stride(int tensor) const { return strides_[0][tensor]; }
  Index row_stride(int tensor) const { return strides_[1][tensor]; }

  // Call `visit(offsets, rows, columns)` on blocks of about `elements`, each of which costs `cycles` an element.
  template <class Visit>
  void each_block(Index elements, Index most_columns, double cycles, const Visit& visit) const {
    const Index columns = std::min(sizes_[0], most_columns), rows = std::min(sizes_[1], ceil_div(elements, columns));
    const Index across = ceil_div(sizes_[0], columns), down = ceil_div(sizes_[1], rows);
    Index blocks = across * down;
    for (int axis = 2; axis < rank_; axis++) blocks *= sizes_[axis];
    parallel_ranges(blocks, 40 + rows * (columns * cycles + 2), [&](Index first, Index last) {
      for (Index block = first; block < last; block++) {
        const Index column = block % across * columns, row = block / across % down * rows;
        visit(offsets(block / across / down, row, column), std::min(rows, sizes_[1] - row),
              std::min(columns, sizes_[0] - column));
      }
    });
  }

 private:
  Offsets offsets(Index outer, Index row, Index column) const {
    Offsets at;
    for (int t = 0; t < count_; t++) at[t] = row * row_stride(t) + column * column_stride(t);
    for (int axis = 2; axis < rank_; outer /= sizes_[axis++]) {
      for (int t = 0; t < count_; t++) at[t] += outer % sizes_[axis] * strides_[axis][t];
    }
    return at;
  }

  int count_, rank_ = 0;
  Index sizes_[kMaxRank];  // The innermost first.
  Offsets strides_[kMaxRank];
};

}  // namespace graphrt
