// A view of an array, and what can be said about its layout.
//
// A value keeps the shape that the program gives it. Its layout lives in its strides alone: after a convolution an
// image is still [batch, channels, height, width], with the channels innermost in memory.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "base/index.h"

namespace graphrt {

constexpr int kMaxRank = 8;

// What an array's elements are.
enum class Type { kFloat32, kUint8, kInt8, kInt32, kBFloat16 };

constexpr Index size_of(Type type) {
  return type == Type::kUint8 || type == Type::kInt8 ? 1 : type == Type::kBFloat16 ? 2 : 4;
}

// What is kept on the stack has a fixed capacity. The entries decline more, and this stands behind them: it raises
// ValueError in Python, and fails the call under XLA.
[[noreturn]] void refuse_overflow();
INLINE void check_room(Index count, Index capacity) {
  if (count > capacity) [[unlikely]]
    refuse_overflow();
}

// A shape, strides, or a list of axes.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<Index> items) : Dims(items.begin(), items.end()) {}
  Dims(const Index* first, const Index* last) {
    while (first != last) push(*first++);
  }
  static Dims filled(int count, Index value);

  int rank() const { return rank_; }
  void push(Index item) { check_room(rank_ + 1, kMaxRank), items_[rank_++] = item; }
  Index& operator[](Index axis) { return items_[axis]; }
  Index operator[](Index axis) const { return items_[axis]; }
  Index& from_end(int place) { return items_[rank_ - place]; }  // 1 is the last.
  Index from_end(int place) const { return items_[rank_ - place]; }
  Index* begin() { return items_; }
  Index* end() { return items_ + rank_; }
  const Index* begin() const { return items_; }
  const Index* end() const { return items_ + rank_; }
  Dims without_last(int count) const { return Dims(begin(), end() - count); }
  Index product() const;
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  int rank_ = 0;
  Index items_[kMaxRank] = {};
};

// The axes from the outermost in memory to the innermost.
using Order = Dims;

struct Tensor {
  char* data = nullptr;
  Dims shape;
  Dims strides;  // In elements. They may be 0 or negative.
  Index itemsize = 4;

  int rank() const { return shape.rank(); }
  Index size() const { return shape.product(); }
  float* floats() const { return reinterpret_cast<float*>(data); }
  Tensor slice(Index axis, Index start, Index count, Index step = 1) const;

  // Where item `index` starts, counting row-major over the first `axes` axes.
  Index offset(Index index, int axes) const;
};

// A view of two dims.
struct Matrix {
  const float* data;
  Index rows, columns;
  Index row_stride, column_stride;
};

// Matrix `index` of a stack, which lies in the last two dims.
Matrix matrix_of(const Tensor& stack, Index index);

Order row_major(int rank);
Order channels_last(int rank);
Order with_innermost(const Order& order, Index axis);

// The order that `x` has. Axes whose stride says nothing, as their size is 1 or they are broadcast, keep their place.
Order order_of(const Tensor& x);

// `x` with its axes in that order.
Tensor sorted(const Tensor& x, const Order& order);

Dims dense_strides(const Dims& shape, const Order& order);
bool is_dense(const Tensor& x, const Order& order);

// NumPy's broadcasting. Each gives nothing where the shapes do not fit.
std::optional<Dims> broadcast(const Dims& a, const Dims& b);
std::optional<Tensor> broadcast_to(const Tensor& x, const Dims& shape);

// `x` under another shape of the same size, if that needs no copy.
std::optional<Tensor> reshaped(const Tensor& x, const Dims& shape);

// A dense tensor seen as [outer, length, inner], where `length` is one axis or a run of them.
struct Folded {
  Index outer, length, inner;
};
Folded fold_around(const Dims& shape, const Order& order, Index axis);

}  // namespace graphrt
