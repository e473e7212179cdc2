#include "kernels/matmul.h"

#include <array>

#include "base/threads.h"
#include "kernels/panels.h"
#include "kernels/rounding.h"
#include "kernels/tiling.h"

namespace graphrt {
namespace {

// One row waits for memory, which gives a core more from several places at once than from one, however far that is
// prefetched.
constexpr Index kStreams = 4, kManyWeights = 65536;

// The whole panels from `column` on, `apart` columns from each other.
template <int kPanels>
void multiply_panels(const float* a, const Panels& b, Index column, Index apart, const float* bias, float* c) {
  constexpr int kSets = kPanels * kTileVectors <= 4 ? 2 : 1;  // With too few sums, each would wait for itself.
  Vec sums[kSets][kPanels][kTileVectors] = {};
  const float* weights = b.at(0, column);
  const Index depth = b.depth, pitch = apart * depth;
  for (Index k = 0; k < depth; k += kSets) {
    UNROLL
    for (int i = 0; i < kSets * kPanels * kTileVectors; i++) {
      const int set = i / (kPanels * kTileVectors), panel = i / kTileVectors % kPanels, v = i % kTileVectors;
      if (set == 0 || k + set < depth)
        sums[set][panel][v] += a[k + set] * load(weights + panel * pitch + (k + set) * kPanel + v * kLanes);
    }
  }
  UNROLL
  for (int i = 0; i < kPanels * kTileVectors; i++) {
    const int panel = i / kTileVectors, v = i % kTileVectors;
    const Index at = column + panel * apart + v * kLanes;
    const Vec sum = kSets == 2 ? sums[0][panel][v] + sums[kSets - 1][panel][v] : sums[0][panel][v];
    store(c + at, bias ? sum + load(bias + at) : sum);
  }
}

void multiply_row(const float* a, const Panels& b, Index first, Index last, const float* bias, float* c) {
  static constexpr std::array kFunctions{multiply_panels<2>, multiply_panels<3>, multiply_panels<kStreams>};
  const Index panels = (last - first) / kPanel, turns = ceil_div(panels, kStreams);
  for (Index turn = 0; panels > 1 && turn < turns; turn++) {
    kFunctions[ceil_div(panels - turn, turns) - 2](a, b, first + turn * kPanel, turns * kPanel, bias, c);
  }
  if (const Index done = first + (panels > 1) * panels * kPanel; done < last)
    multiply(a, 0, 1, b, done, last, bias, c, 0);
}

}  // namespace

void multiply_part(const Rows& a, const Panels& b, Index first, Index last, const float* bias, const Epilogue& epilogue,
                   float* y, Index channels, Index row, Index column) {
  thread_local Scratch<float> unfinished;
  const Index at = row * channels + column, pitch = odd_pitch(last - first);
  const Finish finish = epilogue.finish_at(row, column);
  const Sums c = finish.rounded ? Sums{unfinished.reserve(a.count * pitch + first), pitch, bias, false, finish}
                                : Sums{y + at, channels, bias, false, finish};
  if (const int i = epilogue.large_operand(channels); i >= 0 && !c.finish.residual) {
    const Index size = size_of(epilogue.steps[i].operand_type);
    prefetch_rows(epilogue.operands[i].data + (at + first) * size, channels * size, a.count, (last - first) * size);
  }
  multiply(a, b, first, last, c);
  epilogue.apply_at(c.data + first, channels, row, a.count, column + first, last - first, c.finish.steps());
}

void matmul(const Matrix& a, const Panels& b, const float* bias, const Epilogue& epilogue, float* y, Index first_row) {
  if (rounds(b.format) && a.columns == b.depth && b.depth % 2 == 0 && b.columns > kBlockColumns && a.rows > kTileRows) {
    const Buffer halves(a.rows * b.depth, 2);  // Each block of columns would round them again.
    parallel_ranges(a.rows, 0.2 * b.depth, [&](Index first, Index last) {
      round_to_bfloat16(a.data + first * a.row_stride, a.row_stride, last - first, b.depth,
                        halves.data<uint16_t>() + first * b.depth, b.depth);
    });
    return matmul({halves.data(), a.rows, b.depth / 2, b.depth / 2, 1}, b, bias, epilogue, y, first_row);
  }
  const Tiling tiling(a.rows, b.depth, b.columns, 1, b.format);
  tiling.each_part([&](Index, Tiling::Part part) {
    const FlushSubnormals flush;
    const auto [row, rows, first, last] = part;
    if (a.rows == 1 && b.format == Format::kFloat32 && b.depth * b.columns >= kManyWeights) {
      multiply_row(a.data, b, first, last, bias, y + first_row * b.columns);
      return epilogue.apply(y, b.columns, first_row, 1, first, last - first);
    }
    const EvenRows block(a.data + row * a.row_stride, a.row_stride, rows, a.columns, a.columns != b.depth);
    multiply_part(block, b.for_rows(a.rows), first, last, bias, epilogue, y, b.columns, first_row + row);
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
