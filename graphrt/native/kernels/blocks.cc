#include "kernels/blocks.h"

#include <type_traits>

#include "base/threads.h"
#include "kernels/codes.h"
#include "kernels/dot.h"
#include "kernels/functions.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

constexpr Index kFewRows = 3;    // For more, floats are worth dequantising the weights once.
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
  IntVec nibbles[kMostStep / 4][kTileVectors];
  Vec scale[kTileVectors], zero[kTileVectors];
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

// `choose.operator()<bits, words>()`, for the steps of `w`.
template <class Choose>
auto for_steps_of(const BlockWeights& w, Choose choose) {
  if (w.bits == 8) return choose.template operator()<8, 4>();
  return w.step == 32 ? choose.template operator()<4, 4>() : choose.template operator()<4, 2>();
}

template <class Step>
using AddPanel = void (*)(const Step*, Index, Index, const BlockWeights&, Index, float*);

// Null if the processor has no dot product of bytes.
template <class Short = ShortNibbleDot>
AddPanel<Rounded> rounded_kernel(const BlockWeights& w) {
  if (has_quad_dot())
    return for_steps_of(w, []<int kBits, int kWords> { return add_rounded<QuadNibbleDot, kBits, kWords>; });
  if constexpr (Short::kExists)
    return for_steps_of(w, []<int kBits, int kWords> { return add_rounded<Short, kBits, kWords>; });
  return nullptr;
}

struct Product {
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

void multiply_floats(const Matrix& x, const Product& product) {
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

}  // namespace

void block_matmul(const Matrix& x, const BlockWeights& w, bool rounds, const float* bias, const Epilogue& epilogue,
                  float* y) {
  const Product product{x.rows, w, bias, epilogue, y};
  if (!rounds) return multiply_floats(x, product);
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
