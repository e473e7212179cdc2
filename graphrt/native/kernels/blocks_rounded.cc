// The products of blocks.h whose rows are first rounded to int8.
#include <type_traits>

#include "kernels/block_steps.h"
#include "kernels/codes.h"
#include "kernels/functions.h"

namespace graphrt {
namespace {

// A step of a row, rounded. Beside 4-bit weights, each eight codes are the four even ones and then the four odd ones,
// as the low and the high halves of a word's bytes are.
struct Rounded {
  int32_t codes[kMostStep / 4];
  float scale, sum;
};

// Gives the scale, which is NaN if a value is. `codes` gets whole numbers, and has room for whole vectors.
INLINE float round_block(const float* x, Index count, float* codes) {
  Vec top{};
  for_vectors(count, [&](Index i, Index lanes) { top = maximum(top, abs(load(x + i, lanes))); });
  const float largest = fold_lanes(top, [](Vec a, Vec b) { return maximum(a, b); }),
              inverse = largest > 1e-36f ? 127 / largest : 0;
  for_vectors(count, [&](Index i, Index lanes) {
    Vec scaled = load(x + i, lanes) * inverse;
    asm("" : "+m"(scaled));  // Rounded by itself, as onnxruntime's is, and not fused into the sum.
    store(codes + i, (scaled + kRounder) - kRounder);
  });
  return largest / 127;
}

INLINE void store_step(const float* codes, const BlockWeights& w, float scale, Rounded& to) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Vec sum{};
  for (Index i = 0; i < w.step; i += 16) {
    ByteVec parts[16 / kLanes];
    UNROLL
    for (Index part = 0; part < 16 / kLanes; part++) {
      const Vec whole = load(codes + i + part * kLanes);
      sum += whole, parts[part] = narrow(whole_number(whole + kRounder));
    }
    Bytes bytes;
    std::memcpy(&bytes, parts, sizeof bytes);
    if (w.bits == 4) bytes = shuffle(bytes, bytes, Bytes{0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15});
    std::memcpy(to.codes + i / 4, &bytes, sizeof bytes);
  }
  to.scale = scale, to.sum = sum_lanes(sum);
}

// Call `use(row, start, count, codes, scale)` for each block of each row. Its codes are followed by a step of zeros.
template <class Use>
void round_rows(const Matrix& x, Index block, Use use) {
  parallel_ranges(x.rows, 3.0 * x.columns, [&](Index first, Index last) {
    thread_local Scratch<float> room;
    float* codes = room.reserve(std::min(block, x.columns) + kMostStep);
    for (Index row = first; row < last; row++) {
      for (Index start = 0; start < x.columns; start += block) {
        const Index count = std::min(block, x.columns - start);
        if (count < block) std::fill_n(codes + count, kMostStep, 0.f);
        use(row, start, count, codes, round_block(x.data + row * x.row_stride + start, count, codes));
      }
    }
  });
}

// Sums of products of nibbles and int8. A step's fit 16 bits, so without VNNI they are widened only at its end.
struct ShortNibbleDot {
#if defined(__AVX2__) && !defined(GRAPHRT_WIDE)
  static constexpr bool kExists = true;

  static INLINE IntVec first(IntVec nibbles, IntVec x) {
    IntVec products;
    asm("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(nibbles), "v"(x));
    return products;
  }
  static INLINE void add(IntVec& sums, IntVec nibbles, IntVec x) {
    IntVec products;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(nibbles), "v"(x));
  }
  template <int kFactor>
  static INLINE IntVec total(IntVec sums) {
    static constexpr IntVec kFactors = IntVec{} + 0x10001 * kFactor;
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "vm"(kFactors));
    return sums;
  }
#else
  static constexpr bool kExists = false;
#endif
};

struct QuadNibbleDot : QuadDot {
  static INLINE IntVec first(IntVec nibbles, IntVec x) {
    IntVec sums{};
    add(sums, nibbles, x);
    return sums;
  }
  template <int kFactor>
  static INLINE IntVec total(IntVec sums) {
    return sums * kFactor;
  }
};

// Add a panel's products to the sums of kRows rows, whose steps are `pitch` apart. An 8-bit code is its low nibble and
// 16 times its high one, which are summed apart.
template <class Dot, int kBits, int kWords, int kRows>
INLINE void add_rounded_rows(const Rounded* x, Index pitch, const BlockWeights& w, Index column, float* sums) {
  for (Steps step(w, column); step; ++step, x++) {
    IntVec dots[kBits / 4][kRows][kTileVectors];
    UNROLL
    for (int i = 0; i < 2 * kWords; i++) {
      IntVec nibbles[kTileVectors];
      UNROLL
      for (Index v = 0; v < kTileVectors; v++) {
        nibbles[v] = step.codes(i / 2, v) >> i % 2 * 4 & 0x0F0F0F0F;
      }
      UNROLL
      for (int row = 0; row < kRows; row++) {
        const IntVec terms = IntVec{} + x[row * pitch].codes[kBits == 4 ? i : i / 2];
        UNROLL
        for (Index v = 0; v < kTileVectors; v++) {
          IntVec& dot = dots[kBits == 4 ? 0 : i % 2][row][v];
          i < kBits / 4 ? void(dot = Dot::first(nibbles[v], terms)) : Dot::add(dot, nibbles[v], terms);
        }
      }
    }
    UNROLL
    for (Index v = 0; v < kTileVectors; v++) {
      const Vec scale = step.scale(v), zero = step.zero(v);
      UNROLL
      for (int row = 0; row < kRows; row++) {
        IntVec dot = Dot::template total<1>(dots[0][row][v]);
        if constexpr (kBits == 8) dot += Dot::template total<16>(dots[1][row][v]);
        float* sum = sums + row * kPanel + v * kLanes;
        store(sum, load(sum) + (to_floats(dot) - zero * x[row * pitch].sum) * (scale * x[row * pitch].scale));
      }
    }
  }
}

// A step of a panel of 4-bit codes, with a byte for each.
struct Unpacked {
  UnalignedIntVec nibbles[kMostStep / 4][kTileVectors];
  UnalignedVec scale[kTileVectors], zero[kTileVectors];
};

// The sums of kRows rows. With nothing to unpack, there are registers enough to keep them there.
template <class Dot, int kWords, int kRows>
INLINE void add_unpacked_rows(const Rounded* x, Index pitch, const Unpacked* step, float* sums) {
  Vec totals[kRows][kTileVectors] = {};
  for (const Unpacked* end = step + pitch; step < end; step++, x++) {
    IntVec dots[kRows][kTileVectors];
    UNROLL
    for (int i = 0; i < 2 * kWords; i++) {
      UNROLL
      for (int row = 0; row < kRows; row++) {
        const IntVec terms = IntVec{} + x[row * pitch].codes[i];
        UNROLL
        for (Index v = 0; v < kTileVectors; v++) {
          i ? Dot::add(dots[row][v], step->nibbles[i][v], terms)
            : void(dots[row][v] = Dot::first(step->nibbles[i][v], terms));
        }
      }
    }
    UNROLL
    for (int row = 0; row < kRows; row++) {
      UNROLL
      for (Index v = 0; v < kTileVectors; v++) {
        const Vec dot = to_floats(Dot::template total<1>(dots[row][v]));
        totals[row][v] += (dot - step->zero[v] * x[row * pitch].sum) * (step->scale[v] * x[row * pitch].scale);
      }
    }
  }
  std::memcpy(sums, totals, sizeof totals);
}

// For many rows, a panel is worth unpacking once. Gives how many rows are done.
template <class Dot, int kWords>
Index add_unpacked(const Rounded* x, Index pitch, Index rows, const BlockWeights& w, Index column, float* sums) {
  constexpr int kRows = 3;
  thread_local Scratch<Unpacked> room;
  Unpacked *const panel = room.reserve(w.steps), *to = panel;
  for (Steps step(w, column); step; ++step, to++) {
    for (Index v = 0; v < kTileVectors; v++) {
      UNROLL
      for (int i = 0; i < 2 * kWords; i++) to->nibbles[i][v] = step.codes(i / 2, v) >> i % 2 * 4 & 0x0F0F0F0F;
      to->scale[v] = step.scale(v), to->zero[v] = step.zero(v);
    }
  }
  Index row = 0;
  for (; row + kRows <= rows; row += kRows) {
    add_unpacked_rows<Dot, kWords, kRows>(x + row * pitch, pitch, panel, sums + row * kPanel);
  }
  return row;
}

template <class Dot, int kBits, int kWords>
void add_rounded(const Rounded* x, Index pitch, Index rows, const BlockWeights& w, Index column, float* sums) {
  constexpr int kRows = 16 / kBits;
  Index row = 0;
  if constexpr (kBits == 4 && std::is_same_v<Dot, ShortNibbleDot>) {
    if (rows > 4 * kRows) row = add_unpacked<Dot, kWords>(x, pitch, rows, w, column, sums);
  }
  for (; row + kRows <= rows; row += kRows) {
    add_rounded_rows<Dot, kBits, kWords, kRows>(x + row * pitch, pitch, w, column, sums + row * kPanel);
  }
  for (; row < rows; row++)
    add_rounded_rows<Dot, kBits, kWords, 1>(x + row * pitch, pitch, w, column, sums + row * kPanel);
}

// Null if the processor has no dot product of bytes.
template <class Short = ShortNibbleDot>
AddPanel<Rounded> rounded_kernel(const BlockWeights& w) {
  if (has_quad_dot())
    return for_steps_of(w, []<int kBits, int kWords> { return add_rounded<QuadNibbleDot, kBits, kWords>; });
  if constexpr (Short::kExists)
    return for_steps_of(w, []<int kBits, int kWords> { return add_rounded<Short, kBits, kWords>; });
  return nullptr;
}

}  // namespace

void multiply_rounded(const Matrix& x, const BlockProduct& product) {
  const BlockWeights& w = product.w;
  if (const auto add = rounded_kernel(w)) {
    const Buffer steps(x.rows * w.steps, sizeof(Rounded));
    const int shift = __builtin_ctzl(w.step);
    round_rows(x, w.block, [&](Index row, Index start, Index count, const float* codes, float scale) {
      for (Index i = 0; i < count; i += w.step) {
        store_step(codes + i, w, scale, steps.data<Rounded>()[row * w.steps + ((start + i) >> shift)]);
      }
    });
    return product.by_steps(steps.data<Rounded>(), add);
  }
  const Buffer rounded(x.rows * x.columns);
  round_rows(x, w.block, [&](Index row, Index start, Index count, const float* codes, float scale) {
    for (Index i = 0; i < count; i++) rounded.data()[row * x.columns + start + i] = codes[i] * scale;
  });
  multiply_floats({rounded.data(), x.rows, x.columns, x.columns, 1}, product);
}

}  // namespace graphrt
