#include "kernels/matmul.h"

#include "base/threads.h"

namespace graphrt {

void matmul(const Matrix& a, const Panels& b, const float* bias, const Epilogue& epilogue, float* y, Index first_row) {
  const Tiling tiling(a.rows, b.depth, b.columns);
  parallel_for(tiling.tasks(), tiling.cycles(), [&](Index task) {
    const FlushSubnormals flush;
    const auto [row, rows, first, last] = tiling.part(task);
    float* c = y + (first_row + row) * b.columns;
    multiply(a.data + row * a.row_stride, a.row_stride, rows, b, first, last, bias, c, b.columns);
    epilogue.apply(y, b.columns, first_row + row, rows, first, last - first);
  });
}

void batched_matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue, float* y) {
  const Index rows = a.shape.from_end(2), depth = a.shape.from_end(1), columns = b.shape.from_end(1);
  const Index count = a.shape.without_last(2).product(), size = Panels::size(depth, columns);
  parallel_outer(count, count * (200 + (rows + 8.0) * size / (2 * kLanes)), [&](Index i) {
    thread_local Scratch<float> room;
    const Buffer own = size > 65536 ? Buffer(size) : Buffer();  // A thread does not keep that much.
    const Panels panels{own.data() ? own.data() : room.reserve(size), depth, columns};
    pack(matrix_of(b, i), nullptr, panels);
    matmul(matrix_of(a, i), panels, nullptr, epilogue, y, i * rows);
  });
}

}  // namespace graphrt
