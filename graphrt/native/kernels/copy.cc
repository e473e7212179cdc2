#include "kernels/copy.h"

#include "base/simd.h"
#include "base/walk.h"

namespace graphrt {
namespace {

typedef float Quad __attribute__((vector_size(16), aligned(4)));

// With three columns, each row's fourth element is written too, and then overwritten by the next row's first.
template <int kColumns = 4>
INLINE void transpose_4x4(const float* from, Index from_stride, float* to, Index to_stride) {
  Quad in[4];
  UNROLL
  for (int i = 0; i < 4; i++) in[i] = *reinterpret_cast<const Quad*>(from + i % kColumns * from_stride);
  const Quad low01{in[0][0], in[1][0], in[0][1], in[1][1]}, high01{in[0][2], in[1][2], in[0][3], in[1][3]};
  const Quad low23{in[2][0], in[3][0], in[2][1], in[3][1]}, high23{in[2][2], in[3][2], in[2][3], in[3][3]};
  *reinterpret_cast<Quad*>(to) = Quad{low01[0], low01[1], low23[0], low23[1]};
  *reinterpret_cast<Quad*>(to + to_stride) = Quad{low01[2], low01[3], low23[2], low23[3]};
  *reinterpret_cast<Quad*>(to + 2 * to_stride) = Quad{high01[0], high01[1], high23[0], high23[1]};
  *reinterpret_cast<Quad*>(to + 3 * to_stride) = Quad{high01[2], high01[3], high23[2], high23[3]};
}

// With 16 lanes, any two vectors can be shuffled in one instruction. Each stage swaps two quarters of every square.
template <int kDistance = kLanes / 2>
INLINE void transpose_vectors(Vec (&square)[kLanes]) {
  IntVec upper, lower;
  UNROLL
  for (int lane = 0; lane < kLanes; lane++) {
    upper[lane] = lane & kDistance ? lane - kDistance + kLanes : lane, lower[lane] = upper[lane] + kDistance;
  }
  UNROLL
  for (int i = 0; i < kLanes; i++) {
    if (i & kDistance) continue;
    const Vec first = square[i], second = square[i + kDistance];
    square[i] = shuffle(first, second, upper), square[i + kDistance] = shuffle(first, second, lower);
  }
  if constexpr (kDistance > 1) transpose_vectors<kDistance / 2>(square);
}

// At most kLanes by kLanes.
INLINE void transpose_square(const float* from, Index from_stride, float* to, Index to_stride, Index rows,
                             Index columns) {
  Vec square[kLanes];
  UNROLL
  for (int i = 0; i < kLanes; i++) square[i] = i < columns ? load(from + i * from_stride, rows) : Vec{};
  transpose_vectors(square);
  UNROLL
  for (int i = 0; i < kLanes; i++) {
    if (i < rows) store(to + i * to_stride, square[i], columns);
  }
}

void transpose_squares(const float* from, Index from_stride, float* to, Index to_stride, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      const float* source = from + column * from_stride + row;
      float* target = to + row * to_stride + column;
      if (std::min(rows - row, columns - column) >= kLanes) {
        transpose_square(source, from_stride, target, to_stride, kLanes, kLanes);
      } else {
        transpose_square(source, from_stride, target, to_stride, rows - row, columns - column);
      }
    }
  }
}

// A short run is copied in line, as a call would cost more. Its last vector may overlap the one before.
INLINE void copy_bytes(const char* from, char* to, Index bytes) {
  constexpr Index kStep = sizeof(Vec);
  if (bytes < kStep || bytes > 1024) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (Index at = 0; at < bytes - kStep; at += kStep) std::memcpy(to + at, from + at, kStep);
  std::memcpy(to + bytes - kStep, from + bytes - kStep, kStep);
}

template <Index kSize>
void copy_block(const Walk& walk, const char* from, char* to, Index rows, Index columns) {
  const Index from_step = walk.column_stride(0) * kSize, to_step = walk.column_stride(1) * kSize;
  const Index from_row = walk.row_stride(0) * kSize, to_row = walk.row_stride(1) * kSize;
  if (kSize == 4 && from_row == kSize && to_step == kSize && from_step != kSize) {
    return transpose(reinterpret_cast<const float*>(from), walk.column_stride(0), reinterpret_cast<float*>(to),
                     walk.row_stride(1), rows, columns);
  }
  for (Index row = 0; row < rows; row++) {
    const char* source = from + row * from_row;
    char* target = to + row * to_row;
    if (from_step == kSize && to_step == kSize) {
      copy_bytes(source, target, columns * kSize);
    } else if (from_step == 0 && to_step == kSize) {
      char item[kSize];
      std::memcpy(item, source, kSize);
      for (Index i = 0; i < columns; i++) std::memcpy(target + i * kSize, item, kSize);
    } else {
      for (Index i = 0; i < columns; i++) std::memcpy(target + i * to_step, source + i * from_step, kSize);
    }
  }
}

// The innermost axis of `order` that is longer than 1, or -1.
Index innermost(const Dims& shape, const Order& order) {
  for (int place = 1; place <= order.rank(); place++) {
    if (shape[order.from_end(place)] > 1) return order.from_end(place);
  }
  return -1;
}

// Where the two layouts differ, the blocks' rows should run along the source's own innermost axes.
Order copy_order(const Tensor& from, const Tensor& to) {
  const Order order = order_of(to);
  const Index columns = innermost(to.shape, order);
  if (columns < 0 || from.strides[columns] == 1 || from.strides[columns] == 0) return order;
  Order result = order_of(from);
  if (innermost(from.shape, result) == columns) return order;
  Index run = to.strides[columns];  // Axes that are adjacent to the columns in both stay with them.
  Dims merged;
  for (int place = 1; place <= order.rank(); place++) {
    const Index axis = order.from_end(place);
    if (to.shape[axis] == 1) continue;
    if (to.strides[axis] != run || from.strides[axis] * to.strides[columns] != from.strides[columns] * run) break;
    merged.push(axis);
    run *= to.shape[axis];
  }
  for (int place = 1; place <= merged.rank(); place++) result = with_innermost(result, merged.from_end(place));
  return result;
}

// The elements that a border of `width` repeats. `inside` is the first element beyond the border at the start of the
// axis, or the last before the one at its end.
Tensor border_source(const Tensor& y, Index axis, Border border, Index inside, Index size, Index width, bool at_start) {
  if (border == Border::kEdge) return y.slice(axis, inside, width, 0);
  if (border == Border::kReflect) return y.slice(axis, at_start ? inside + width : inside - 1, width, -1);
  return y.slice(axis, at_start ? inside + size - width : inside - size + 1, width);
}

void resample_row(const float* x, Index inner, const int32_t* sources, const float* weights, Index taps, float* y) {
  if (!weights) {
    if (inner > 1) return copy_bytes(reinterpret_cast<const char*>(x + *sources * inner), (char*)y, inner * 4);
    *y = x[*sources];
  } else if (inner == 1) {
    float total = 0;
    for (Index tap = 0; tap < taps; tap++) total += x[sources[tap]] * weights[tap];
    *y = total;
  } else {
    for_vectors(inner, [&](Index i, Index lanes) {
      Vec total{};
      for (Index tap = 0; tap < taps; tap++) total += load(x + sources[tap] * inner + i, lanes) * weights[tap];
      store(y + i, total, lanes);
    });
  }
}

}  // namespace

void transpose(const float* from, Index from_stride, float* to, Index to_stride, Index rows, Index columns) {
  if (kLanes == 16 && std::min(rows, columns) >= 7)
    return transpose_squares(from, from_stride, to, to_stride, rows, columns);
  for (; columns == 3 && to_stride == 3 && rows > 4; rows -= 4, from += 4, to += 12) {  // A picture's colours.
    transpose_4x4<3>(from, from_stride, to, 3);
  }
  const Index whole_rows = rows & ~3, whole_columns = columns & ~3;
  for (Index row = 0; row < whole_rows; row += 4) {
    for (Index column = 0; column < whole_columns; column += 4) {
      transpose_4x4(from + column * from_stride + row, from_stride, to + row * to_stride + column, to_stride);
    }
  }
  for (Index column = whole_columns; column < columns; column++) {
    for (Index row = 0; row < whole_rows; row++) to[row * to_stride + column] = from[column * from_stride + row];
  }
  for (Index row = whole_rows; row < rows; row++) {
    for (Index column = 0; column < columns; column++) to[row * to_stride + column] = from[column * from_stride + row];
  }
}

void copy(const Tensor& from, const Tensor& to) {
  if (to.size() == 0) return;
  const Tensor both[] = {from, to};
  const Walk walk(copy_order(from, to), both);
  const Index size = to.itemsize;
  const auto block = size == 4 ? copy_block<4> : size == 8 ? copy_block<8> : size == 2 ? copy_block<2> : copy_block<1>;
  const bool crossed = walk.row_stride(0) == 1 && walk.column_stride(0) > 1;
  walk.each_block(crossed ? 2048 : 8192, crossed ? 32 : 8192, crossed ? 1.0 : 0.4,
                  [&](const Walk::Offsets& at, Index rows, Index columns) {
                    block(walk, from.data + at[0] * size, to.data + at[1] * size, rows, columns);
                  });
}

Held::Held(const Dims& shape, const Order& order, Index itemsize)
    : Tensor{nullptr, shape, dense_strides(shape, order), itemsize}, buffer(shape.product(), itemsize) {
  data = buffer.data<char>();
}

Held dense(const Tensor& x, const Order& order) {
  if (is_dense(x, order)) return Held({x.data, x.shape, dense_strides(x.shape, order), x.itemsize});
  Held result(x.shape, order, x.itemsize);
  copy(x, result);
  return result;
}

Held with_unit_stride(const Tensor& x, const Order& order) {
  const Index axis = order.from_end(1);
  if (x.shape[axis] > 1 && x.strides[axis] != 1) return dense(x, order);
  Held same(x);
  same.strides[axis] = 1;
  return same;
}

void pad(const Tensor& x, const Dims& before, Border border, float fill, const Tensor& y) {
  Tensor filled = y;
  for (int axis = 0; axis < x.rank(); axis++) filled = filled.slice(axis, before[axis], x.shape[axis]);
  copy(x, filled);
  for (int axis = 0; axis < x.rank(); axis++) {  // Each axis in turn grows to its full size.
    const Index size = x.shape[axis], start = before[axis], end = start + size;
    filled = filled.slice(axis, -start, y.shape[axis]);
    for (bool at_start : {true, false}) {
      const Index width = at_start ? start : y.shape[axis] - end;
      if (width == 0) continue;
      const Tensor target = filled.slice(axis, at_start ? 0 : end, width);
      if (border == Border::kConstant) {
        copy({reinterpret_cast<char*>(&fill), target.shape, Dims::filled(x.rank(), 0)}, target);
      } else {
        copy(border_source(filled, axis, border, at_start ? start : end - 1, size, width, at_start), target);
      }
    }
  }
}

void resample(const float* x, Folded folded, const int32_t* sources, const float* weights, Index count, Index taps,
              float* y) {
  const auto [outer, length, inner] = folded;
  parallel_ranges(outer * count, taps * (3 + inner * 0.3),
                  [&, length = length, inner = inner](Index first, Index last) {
                    Index slab = first / count, i = first % count;
                    for (Index row = first; row < last; row++) {
                      resample_row(x + slab * length * inner, inner, sources + i * taps,
                                   weights ? weights + i * taps : nullptr, taps, y + row * inner);
                      if (++i == count) i = 0, slab++;
                    }
                  });
}

}  // namespace graphrt
