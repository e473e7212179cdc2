#include "kernels/blocks.h"

#include "kernels/block_steps.h"

namespace graphrt {
namespace {

constexpr Index kFewRows = 3;  // For more, floats are worth dequantising the weights once.
// A step of a row as floats. A code is masked where it lies in its half of a word, so each term makes up for that.
struct Weighted {
  float terms[kMostStep], sum;
};

void weigh_row(const float* x, const BlockWeights& w, Weighted* to) {
  Vec factors;
  for (int lane = 0; lane < kLanes; lane++) factors[lane] = 1.f / (1 << lane * w.bits % 16);
  for (Index start = 0; start < w.depth; start += w.step, to++) {
    Vec sum{};
    for (Index i = 0; i < w.step; i += kLanes) {
      const Vec terms = start + i < w.depth ? load(x + start + i, w.depth - start - i) : Vec{};
      sum += terms, store(to->terms + i, terms * factors);
    }
    to->sum = sum_lanes(sum);
  }
}

template <int kBits, int kWords>
void add_weighted(const Weighted* x, Index pitch, Index rows, const BlockWeights& w, Index column, float* sums) {
  constexpr int kCodes = 16 / kBits;  // In half a word.
  for (Steps step(w, column); step; ++step, x++) {
    for (Index row = 0; row < rows; row++) {
      Vec dots[kTileVectors][2] = {};
      UNROLL
      for (int half = 0; half < 2 * kWords; half++) {
        UNROLL
        for (Index v = 0; v < kTileVectors; v++) {
          const IntVec codes = step.codes(half / 2, v) >> half % 2 * 16;
          UNROLL
          for (int i = 0; i < kCodes; i++) {
            dots[v][i % 2] +=
                to_floats(codes & ((1 << kBits) - 1) << i * kBits) * x[row * pitch].terms[half * kCodes + i];
          }
        }
      }
      UNROLL
      for (Index v = 0; v < kTileVectors; v++) {
        float* sum = sums + row * kPanel + v * kLanes;
        store(sum, load(sum) + (dots[v][0] + dots[v][1] - step.zero(v) * x[row * pitch].sum) * step.scale(v));
      }
    }
  }
}

// One panel as floats, in rows of `width`. It writes whole steps.
template <int kBits, int kWords>
void dequantize_panel(const BlockWeights& w, Index column, Index width, float* to) {
  constexpr int kCodes = 32 / kBits;
  for (Steps step(w, column); step; ++step, to += kWords * kCodes * width) {
    for (Index v = 0; v < width / kLanes; v++) {
      const Vec scale = step.scale(v), zero = step.zero(v);
      for (int word = 0; word < kWords; word++) {
        const IntVec codes = step.codes(word, v);
        UNROLL
        for (int i = 0; i < kCodes; i++) {
          const Vec code = to_floats(codes >> i * kBits & ((1 << kBits) - 1));
          store(to + (word * kCodes + i) * width + v * kLanes, (code - zero) * scale);
        }
      }
    }
  }
}

}  // namespace

void multiply_floats(const Matrix& x, const BlockProduct& product) {
  const BlockWeights& w = product.w;
  if (x.rows <= kFewRows) {
    const Buffer steps(x.rows * w.steps, sizeof(Weighted));
    for (Index row = 0; row < x.rows; row++) {
      weigh_row(x.data + row * x.row_stride, w, steps.data<Weighted>() + row * w.steps);
    }
    const auto add = for_steps_of(w, []<int kBits, int kWords> { return add_weighted<kBits, kWords>; });
    return product.by_steps(steps.data<Weighted>(), add);
  }
  const auto dequantize = for_steps_of(w, []<int kBits, int kWords> { return dequantize_panel<kBits, kWords>; });
  product.in_parts([&](const Tiling::Part& part) {
    constexpr Index kAtOnce = 64;  // Columns.
    thread_local Scratch<float> room;
    float* floats = room.reserve(w.depth * kAtOnce + kMostStep * kPanel);
    for (Index first = part.first; first < part.last; first += kAtOnce) {
      const Panels panels{floats, w.depth, std::min(kAtOnce, part.last - first)};
      for (Index i = 0; i < panels.columns; i += kPanel) dequantize(w, first + i, panels.width_at(i), panels.at(0, i));
      multiply(x.data + part.row * x.row_stride, x.row_stride, part.rows, panels, 0, panels.columns,
               product.bias ? product.bias + first : nullptr, product.y + part.row * w.columns + first, w.columns);
    }
  });
}

void block_matmul(const Matrix& x, const BlockWeights& w, bool rounds, const float* bias, const Epilogue& epilogue,
                  float* y) {
  const BlockProduct product{x.rows, w, bias, epilogue, y};
  rounds ? multiply_rounded(x, product) : multiply_floats(x, product);
}

}  // namespace graphrt
