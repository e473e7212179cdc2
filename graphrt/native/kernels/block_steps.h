// What the products of blocks.h share: walking a panel's steps, and dividing the result.
#pragma once

#include "kernels/blocks.h"
#include "kernels/dot.h"
#include "kernels/panels.h"
#include "kernels/tiling.h"

namespace graphrt {

constexpr Index kMostStep = 32;  // Terms.

INLINE IntVec load_words(const int32_t* from) { return *reinterpret_cast<const UnalignedIntVec*>(from); }
INLINE Vec to_floats(IntVec x) { return __builtin_convertvector(x, Vec); }

// The steps of one panel, in order.
class Steps {
 public:
  Steps(const BlockWeights& w, Index column)
      : codes_(w.codes.at<int32_t>(column)),
        scales_(w.scales.at<float>(column)),
        float_zeros_(w.float_zeros.at<float>(column)),
        packed_zeros_(w.packed_zeros.at<int32_t>(column)),
        plane_(w.codes.plane_size()),
        bits_(w.bits),
        step_(w.step),
        size_(w.block),
        left_(w.depth) {}

  INLINE explicit operator bool() const { return left_ > 0; }

  INLINE void operator++() {
    codes_ += kPanel, left_ -= step_, within_ += step_;
    if (within_ == size_) within_ = 0, block_++;
  }

  INLINE IntVec codes(int word, Index v) const { return load_words(codes_ + word * plane_ + v * kLanes); }
  INLINE Vec scale(Index v) const { return load(scales_ + block_ * kPanel + v * kLanes); }
  INLINE Vec zero(Index v) const {
    if (float_zeros_) return load(float_zeros_ + block_ * kPanel + v * kLanes);
    if (!packed_zeros_) return splat(bits_ == 4 ? 8 : 128);
    const Index bit = block_ * bits_;
    const IntVec word = load_words(packed_zeros_ + (bit >> 5) * kPanel + v * kLanes);
    return to_floats(word >> static_cast<int>(bit & 31) & ((1 << bits_) - 1));
  }

 private:
  const int32_t* codes_;
  const float *const scales_, *const float_zeros_;
  const int32_t* const packed_zeros_;
  const Index plane_;
  const int bits_;
  const Index step_, size_;
  Index left_, block_ = 0, within_ = 0;
};

// `choose.operator()<bits, words>()`, for the steps of `w`.
template <class Choose>
auto for_steps_of(const BlockWeights& w, Choose choose) {
  if (w.bits == 8) return choose.template operator()<8, 4>();
  return w.step == 32 ? choose.template operator()<4, 4>() : choose.template operator()<4, 2>();
}

template <class Step>
using AddPanel = void (*)(const Step*, Index, Index, const BlockWeights&, Index, float*);

struct BlockProduct {
  Index rows;
  const BlockWeights& w;
  const float* bias;
  const Epilogue& epilogue;
  float* y;

  // `fill(part)` computes a part of the result.
  template <class Fill>
  void in_parts(Fill fill) const {
    const Tiling tiling(rows, w.depth, w.columns);
    tiling.each_part([&](Index, Tiling::Part part) {
      const FlushSubnormals flush;
      fill(part);
      epilogue.apply(y, w.columns, part.row, part.rows, part.first, part.last - part.first);
    });
  }

  template <class Step>
  void by_steps(const Step* x, AddPanel<Step> add) const {
    in_parts([&](const Tiling::Part& part) {
      thread_local Scratch<float> room;
      float* sums = room.reserve(part.rows * kPanel);
      for (Index column = part.first; column < part.last; column += kPanel) {
        std::fill_n(sums, part.rows * kPanel, 0.f);
        add(x + part.row * w.steps, w.steps, part.rows, w, column, sums);
        for (Index row = 0; row < part.rows; row++) {
          for_vectors(std::min(kPanel, part.last - column), [&](Index i, Index lanes) {
            const Vec shift = bias ? load(bias + column + i, lanes) : Vec{};
            store(y + (part.row + row) * w.columns + column + i, load(sums + row * kPanel + i) + shift, lanes);
          });
        }
      }
    });
  }
};

void multiply_floats(const Matrix& x, const BlockProduct& product);
void multiply_rounded(const Matrix& x, const BlockProduct& product);

}  // namespace graphrt
