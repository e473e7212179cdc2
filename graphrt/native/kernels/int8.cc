// With x as uint8 and w as int8, the sum of (x - x0)(w - w0) over n terms is
//   sum(x w) - x0 sum(w) - w0 (sum(x) - n x0).
// Only the first is a product. Sums are taken as unsigned, so that they may wrap on the way.
#include "kernels/int8.h"

#include <cmath>
#include <utility>

#include "base/threads.h"
#include "kernels/codes.h"
#include "kernels/copy.h"
#include "kernels/dot.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

struct Tile {
  const char* x;  // Rows of `words` lanes' worth of terms, one after another.
  Index words;
  const int8_t* w;
  const int32_t* initial;
  int32_t* sums;
  Index stride;
  uintptr_t ahead;
  Index ahead_step;
  std::span<const Int8Filter::Spill> spills;
};

// OctetDot takes two words at a time, and so has registers for half the rows.
template <class Dot>
constexpr Index kWordsAtOnce = std::is_same_v<Dot, OctetDot> ? 2 : 1;
template <class Dot>
constexpr Index kRowsAtOnce = kTileRows / kWordsAtOnce<Dot>;

template <class Dot, int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  constexpr Index kWords = kWordsAtOnce<Dot>;
  IntVec sums[kRows][kVectors];
  UNROLL
  for (int row = 0; row < kRows; row++) {
    UNROLL
    for (int v = 0; v < kVectors; v++)
      sums[row][v] = *reinterpret_cast<const UnalignedIntVec*>(tile.initial + v * kLanes);
  }
  const int32_t* x = reinterpret_cast<const int32_t*>(tile.x);
  const int8_t* w = tile.w;
  uintptr_t ahead = tile.ahead;
  const Index words = tile.words, ahead_step = tile.ahead_step * kWords;
  for (Index k = 0; k < words; k += kWords, ahead += ahead_step) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    IntVec weights[kWords * kVectors];
    UNROLL
    for (int v = 0; v < kWords * kVectors; v++, w += kLanes * Dot::kTerms) weights[v] = Dot::load(w);
    UNROLL
    for (int row = 0; row < kRows; row++) {
      const int32_t* terms = x + row * words + k;
      UNROLL
      for (int v = 0; v < kVectors; v++) {
        if constexpr (kWords == 2) {
          Dot::add(sums[row][v], terms[0] + IntVec{}, weights[v], terms[1] + IntVec{}, weights[kVectors + v]);
        } else {
          Dot::add(sums[row][v], terms[0] + IntVec{}, weights[v]);
        }
      }
    }
  }
  int32_t* const out = tile.sums;
  const Index stride = tile.stride;
  UNROLL
  for (int row = 0; row < kRows; row++) {
    UNROLL
    for (int v = 0; v < kVectors; v++)
      *reinterpret_cast<UnalignedIntVec*>(out + row * stride + v * kLanes) = sums[row][v];
  }
  if constexpr (kWords == 2) {
    const uint8_t* inputs = reinterpret_cast<const uint8_t*>(x);
    for (const auto [term, column, weight] : tile.spills) {
      UNROLL
      for (int row = 0; row < kRows; row++)
        reinterpret_cast<uint32_t*>(out)[row * stride + column] += inputs[row * words * 4 + term] * weight;
    }
  }
}

template <class Dot>
auto tile_function(Index rows, Index width) {
  static constexpr auto kFunctions = []<size_t... i>(std::index_sequence<i...>) {
    return std::array{multiply_tile<Dot, i / kTileVectors + 1, i % kTileVectors + 1>...};
  }(std::make_index_sequence<kRowsAtOnce<Dot> * kTileVectors>());
  return kFunctions[(rows - 1) * kTileVectors + width / kLanes - 1];
}

// The windows of a convolution, as rows of codes.
class Windows {
 public:
  Windows(const Tensor& x, const Window& window, Index channels, char padding)
      : image_(x), data_(x.data), window_(window), channels_(channels), padding_(padding) {}

  // Output `place` of `line`. A window of one tap is read where it lies, and any other is gathered in `room`.
  const char* row(const Line& line, Index place, Index group, char* room) const {
    const auto& [depth, height, width] = window_;
    const Index taps = depth.kernel * height.kernel * width.kernel, step = width.dilation * image_.strides[2];
    const bool whole = depth.covers(line.z) && height.covers(line.y) && width.covers(place);
    const Index first = line.sample * image_.batch_stride + group * channels_ + width.start(place) * image_.strides[2];
    auto start = [&](Index z, Index y) {
      return first + (depth.start(line.z) + z * depth.dilation) * image_.strides[0] +
             (height.start(line.y) + y * height.dilation) * image_.strides[1];
    };
    if (whole && taps == 1) return data_ + start(0, 0);
    if (!whole) std::memset(room, padding_, taps * channels_);
    const auto [first_z, last_z] = depth.taps_inside(line.z);
    const auto [first_y, last_y] = height.taps_inside(line.y);
    const auto [first_x, last_x] = width.taps_inside(place);
    const Index run = step == channels_ ? std::max<Index>(last_x - first_x, 1) : 1;
    for (Index z = first_z; z < last_z; z++) {
      for (Index y = first_y; y < last_y; y++) {
        for (Index x = first_x; x < last_x; x += run) {
          std::memcpy(room + ((z * height.kernel + y) * width.kernel + x) * channels_, data_ + (start(z, y) + x * step),
                      run * channels_);
        }
      }
    }
    return room;
  }

  const Window& window() const { return window_; }

 private:
  Image image_;  // For its strides.
  const char* data_;
  Window window_;
  Index channels_;
  char padding_;
};

// One task: a block of rows by some panels.
template <class Dot>
class Block8 {
 public:
  using Input = typename Dot::Input;
  static constexpr Index kRows = kRowsAtOnce<Dot>;

  Block8(const Int8Filter& filter, Index group, Tiling::Part part, Type type, int32_t zero)
      : filter_(filter),
        group_(group),
        part_(part),
        flip_(type == Type::kInt8 ? 128 : 0),
        zero_(zero + flip_ - Dot::kOffset),
        width_(round_up(part.last - part.first, kLanes)),
        column_(group * filter.padded_outputs + part.first) {
    thread_local Scratch<Input> inputs;
    thread_local Scratch<int32_t> sums;
    inputs_ = inputs.reserve((part.rows + 1) * filter.padded_depth);
    sums_ = sums.reserve((part.rows + 1) * width_);
  }

  void gather(const Windows& windows) {
    const Index count = windows.window()[2].count, depth = filter_.depth;
    char* room = reinterpret_cast<char*>(inputs_ + part_.rows * filter_.padded_depth);
    const bool as_they_are = sizeof(Input) == 1 && flip_ == Dot::kOffset;
    Line line(windows.window(), part_.row / count);
    for (Index row = 0, place = part_.row % count; row < part_.rows; row++, place++) {
      if (place == count) line = Line(windows.window(), (part_.row + row) / count), place = 0;
      Input* to = inputs_ + row * filter_.padded_depth;
      char* const at = as_they_are ? reinterpret_cast<char*>(to) : room;
      const char* codes = windows.row(line, place, group_, at);
      if (!as_they_are) {
        convert(reinterpret_cast<const uint8_t*>(codes), depth, flip_, to);
      } else if (codes != at) {
        std::memcpy(at, codes, depth);
      }
      std::fill(to + depth, to + filter_.padded_depth, 0);
    }
  }

  void multiply() {
    int32_t* initial = sums_ + part_.rows * width_;
    start_sums(filter_.bias.data() + column_, filter_.sums.data() + column_, zero_, width_, initial);
    const Index words = filter_.padded_depth / Dot::kTerms;
    const Index step =
        std::min<Index>(64 / kWordsAtOnce<Dot>, ceil_div(kPanel * Dot::kTerms, ceil_div(part_.rows, kRows)));
    for (Index at = 0; at < width_; at += kPanel) {
      const Index width = std::min(kPanel, width_ - at);
      const int8_t* w = filter_.panel(group_, part_.first + at);
      const auto next = reinterpret_cast<uintptr_t>(w + width * filter_.padded_depth);
      Tile tile{
          nullptr, words, w, initial + at, nullptr, width_, next, step, filter_.spills_of(group_, part_.first + at)};
      for (Index row = 0; row < part_.rows; row += kRows, tile.ahead += step * words) {
        tile.x = reinterpret_cast<const char*>(inputs_ + row * filter_.padded_depth);
        tile.sums = sums_ + row * width_ + at;
        tile_function<Dot>(std::min(kRows, part_.rows - row), width)(tile);
      }
    }
    if (!filter_.zeros.empty()) subtract_weights_zeros();
  }

  void finish(const Int8Ending& ending) {
    const Index columns = part_.last - part_.first, stride = filter_.groups * filter_.outputs;
    const Index column = first_column(), at_once = ceil_div(2048, columns);
    for (Index done = 0; done < part_.rows; done += at_once) {
      const Index rows = std::min(at_once, part_.rows - done), at = (part_.row + done) * stride + column;
      int32_t* sums = sums_ + done * width_;
      char* y = ending.y + at * size_of(ending.type);
      if (ending.type == Type::kInt32) {
        for (Index row = 0; row < rows; row++) std::memcpy(y + row * stride * 4, sums + row * width_, columns * 4);
        continue;
      }
      if (ending.type == Type::kFloat32) {
        to_floats(sums, ending, ending.epilogue, {nullptr, 0, reinterpret_cast<float*>(y), stride, rows, columns},
                  part_.row + done);
      } else if (ending.type == Type::kUint8) {
        to_bytes<0>(sums, ending, rows, part_.row + done, y);
      } else {
        to_bytes<-128>(sums, ending, rows, part_.row + done, y);
      }
    }
  }

 private:
  static void convert(const uint8_t* __restrict from, Index count, uint8_t flip, Input* __restrict to) {
    constexpr Index kStep = 16;
    Index i = 0;
    for (; i + kStep <= count; i += kStep) widen_codes<Dot>(from + i, flip, to + i);
    for (; i < count; i++) to[i] = static_cast<Input>((from[i] ^ flip) - Dot::kOffset);
  }

  static void start_sums(const int32_t* bias, const int32_t* totals, uint32_t zero, Index width,
                         int32_t* __restrict to) {
    for (Index i = 0; i < width; i += kLanes) {
      for (Index lane = i; lane < i + kLanes; lane++) to[lane] = bias[lane] - zero * totals[lane];
    }
  }

  void subtract_weights_zeros() {
    const int32_t* zeros = filter_.zeros.data() + column_;
    for (Index row = 0; row < part_.rows; row++) {
      const Input* inputs = inputs_ + row * filter_.padded_depth;
      uint32_t total = -static_cast<uint32_t>(filter_.depth) * zero_;
      for (Index i = 0; i < filter_.depth; i++) total += inputs[i];
      int32_t* sums = sums_ + row * width_;
      for (Index i = 0, width = width_; i < width; i++) sums[i] -= total * zeros[i];
    }
  }

  Index first_column() const { return group_ * filter_.outputs + part_.first; }

  // A function from a row's sums, from `i` on, to floats.
  auto scaling(const Int8Ending& ending) const {
    const float *factors = ending.factors, *shifts = ending.shifts;
    return [=, column = first_column()](const int32_t* sums, Index i, Index lanes) __attribute__((always_inline)) {
      const Vec exact = __builtin_convertvector(*reinterpret_cast<const UnalignedIntVec*>(sums + i), Vec);
      const Vec scaled = factors ? exact * load(factors + column + i, lanes) : exact;
      return shifts ? scaled + load(shifts + column + i, lanes) : scaled;
    };
  }

  void to_floats(const int32_t* sums, const Int8Ending& ending, const Epilogue& steps, Block y, Index first_row) {
    const auto scaled = scaling(ending);
    for (Index row = 0; row < y.rows; row++) {
      for_vectors(y.columns, [=, from = sums + row * width_, to = y.out + row * y.out_stride](Index i, Index lanes)
                                 __attribute__((always_inline)) { store(to + i, scaled(from, i, lanes), lanes); });
    }
    y.in = y.out, y.in_stride = y.out_stride;
    steps.apply_to(y, first_row, first_column());
  }

  // The last step is the one that quantises. It is done while storing, and if it is the only one, so is the scaling.
  template <int kLowest>
  void to_bytes(int32_t* sums, const Int8Ending& ending, Index rows, Index first_row, char* y) {
    const Index columns = part_.last - part_.first, stride = filter_.groups * filter_.outputs, width = width_;
    Epilogue before = ending.epilogue;
    const Step last = before.steps.back();
    before.steps = before.steps.first(before.steps.size() - 1);
    auto store_rows = [=](auto read) {
      for (Index row = 0; row < rows; row++) {
        for_vectors(columns, [=](Index i, Index lanes) __attribute__((always_inline)) {
          store_codes(to_codes<kLowest>(read(sums + row * width, i, lanes), last.alpha, last.beta), lanes,
                      y + row * stride + i);
        });
      }
    };
    if (before.steps.empty()) return store_rows(scaling(ending));
    to_floats(sums, ending, before, {nullptr, 0, reinterpret_cast<float*>(sums), width, rows, columns}, first_row);
    store_rows([](const int32_t* row, Index i, Index) { return load(reinterpret_cast<const float*>(row) + i); });
  }

  const Int8Filter& filter_;
  Index group_;
  Tiling::Part part_;
  int32_t flip_, zero_;
  Index width_, column_;
  Input* inputs_;
  int32_t* sums_;
};

template <class Dot>
void convolve_with(const Tensor& x, Type type, int32_t zero, const Window& window, const Int8Filter& filter,
                   const Int8Ending& ending) {
  const Windows windows(x, window, filter.inputs, static_cast<char>(zero));
  const Index rows = Line::count(window, x.shape[0]) * window[2].count, words = filter.padded_depth / Dot::kTerms;
  const Tiling tiling = Tiling::of_gathered_rows(rows, words, filter.outputs, filter.groups);
  parallel_for(tiling.tasks() * filter.groups, tiling.cycles() * filter.groups, [&](Index task) {
    Block8<Dot> block(filter, task % filter.groups, tiling.part(task / filter.groups), type, zero);
    block.gather(windows);
    block.multiply();
    block.finish(ending);
  });
}

}  // namespace

void convolve_int8(const Tensor& x, Type type, int32_t zero, const Window& window, const Int8Filter& filter,
                   const Int8Ending& ending) {
  constexpr std::array kByForm{convolve_with<PairDot>, convolve_with<QuadDot>, convolve_with<OctetDot>};
  kByForm[static_cast<int>(filter.form)](x, type, zero, window, filter, ending);
}

Quantization covering(const float* x, Index size) {
  constexpr Index kPart = 16384;
  std::vector<std::array<float, 3>> parts(ceil_div(size, kPart));
  parallel_for(parts.size(), 0.3 * size, [&](Index part) {
    const float* from = x + part * kPart;
    Vec low{}, high{}, odd{};
    for_vectors(std::min(kPart, size - part * kPart), [&](Index i, Index lanes) {
      const Vec v = load(from + i, lanes);
      low = at_most(low, v), high = at_least(high, v), odd = v != v ? v : odd;
    });
    parts[part] = {fold_lanes(low, minimum), fold_lanes(high, maximum), sum_lanes(odd)};
  });
  float low = 0, high = 0, odd = 0;
  for (const auto& part : parts) low = std::min(low, part[0]), high = std::max(high, part[1]), odd += part[2];
  const float scale = odd + (high == low ? 1 : (high - low) / 255), zero = -low / scale;
  return {scale, zero == zero ? std::nearbyint(std::clamp(zero, 0.f, 255.f)) : 0};
}

}  // namespace graphrt
