// With x as uint8 and w as int8, the sum of (x - x0)(w - w0) over n terms is
//   sum(x w) - x0 sum(w) - w0 (sum(x) - n x0).
// Only the first is a product. Sums are taken as unsigned, so that they may wrap on the way.
#include "kernels/int8.h"

#include "base/threads.h"
#include "kernels/int8_tiles.h"
#include "kernels/tiling.h"

namespace graphrt {
namespace {

constexpr Index kColumns = Int8Sums::kMostColumns;

// A run is often a few bytes, for which a call would cost more. Its last piece may overlap the one before.
template <Index kPiece = sizeof(Vec)>
INLINE void copy_run(const char* from, Index bytes, char* to) {
  if constexpr (kPiece > 1) {
    if (bytes < kPiece) return copy_run<kPiece / 2>(from, bytes, to);
  }
  for (Index at = 0; at < bytes - kPiece; at += kPiece) std::memcpy(to + at, from + at, kPiece);
  std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
}

// The windows of a convolution, as rows of codes.
class Windows {
 public:
  Windows(const Tensor& x, const Window& window, Index channels, char padding)
      : image_(x), data_(x.data), window_(window), channels_(channels), padding_(padding) {}

  // The windows of `count` outputs of `line` from `first` on, `pitch` bytes apart.
  void gather(const Line& line, Index first, Index count, Index group, char* to, Index pitch) const {
    const auto& [depth, height, width] = window_;
    const Index length = width.kernel * channels_;
    for (Index tap_z = 0; tap_z < depth.kernel; tap_z++) {
      for (Index tap_y = 0; tap_y < height.kernel; tap_y++, to += length) {
        const Index z = depth.start(line.z) + tap_z * depth.dilation,
                    y = height.start(line.y) + tap_y * height.dilation;
        if (depth.holds(z) && height.holds(y)) {
          const Index row = line.sample * image_.batch_stride + z * image_.strides[0] + y * image_.strides[1];
          gather_row(data_ + row + group * channels_, first, count, to, pitch);
        } else {
          for (Index i = 0; i < count; i++) std::memset(to + i * pitch, padding_, length);
        }
      }
    }
  }

  const Window& window() const { return window_; }

  // The input itself from `row` on, if each window is a pixel of whole, aligned words, and those are evenly spaced.
  const char* in_place(Index row, Index group) const {
    const Index step = image_.strides[2];
    Index size = window_[2].size * step;
    for (const int i : {1, 0}) {
      if (window_[i].size > 1 && image_.strides[i] != size) return nullptr;
      size *= window_[i].size;
    }
    const bool is_aligned = (reinterpret_cast<uintptr_t>(data_) | step | channels_) % 4 == 0;
    const bool fits = is_pointwise(window_) && is_aligned && (image_.batch == 1 || image_.batch_stride == size);
    return fits ? data_ + row * step + group * channels_ : nullptr;
  }
  Index step() const { return image_.strides[2]; }

 private:
  void gather_row(const char* row, Index first, Index count, char* to, Index pitch) const {
    const Axis axis = window_[2];
    const Index step = image_.strides[2], channels = channels_;
    const bool adjacent = axis.kernel == 1 || axis.dilation * step == channels;
    for (Index output = first; output < first + count; output++, to += pitch) {
      if (adjacent && axis.covers(output)) {
        copy_run(row + axis.start(output) * step, axis.kernel * channels, to);
        continue;
      }
      for (Index tap = 0, place = axis.start(output); tap < axis.kernel; tap++, place += axis.dilation) {
        axis.holds(place) ? copy_run(row + place * step, channels, to + tap * channels)
                          : void(std::memset(to + tap * channels, padding_, channels));
      }
    }
  }

  Image image_;  // For its strides.
  const char* data_;
  Window window_;
  Index channels_;
  char padding_;
};

// One task: a block of rows by some panels.
template <class Tiles>
class Block8 {
 public:
  using Input = typename Tiles::Input;

  Block8(const Int8Filter& filter, Index group, Tiling::Part part, Type type, int32_t zero)
      : filter_(filter),
        group_(group),
        part_(part),
        flip_(type == Type::kInt8 ? 128 : 0),
        zero_(zero + flip_ - Tiles::kOffset),
        pitch_(round_up(filter.padded_depth, 64) | 64) {
    thread_local Scratch<Input> inputs;
    thread_local Scratch<int32_t> sums;
    inputs_ = inputs.reserve(round_up(part.rows, Tiles::kMostRows) * pitch_);
    sums_ = sums.reserve((part.rows + 1) * kColumns + part.rows);
  }

  // What lies past the depth meets weights of 0.
  void gather(const Windows& windows) {
    constexpr bool kReadsWords = sizeof(Input) == 1 && Tiles::kMostRows <= kTileRows;
    const char* given = kReadsWords && flip_ == Tiles::kOffset ? windows.in_place(part_.row, group_) : nullptr;
    if (given) {
      inputs_ = reinterpret_cast<Input*>(const_cast<char*>(given)), pitch_ = windows.step();
    } else {
      copy(windows);
    }
    if (!filter_.zeros.empty()) sum_rows();
  }

  void copy(const Windows& windows) {
    thread_local Scratch<char> room;
    const Index count = windows.window()[2].count;
    char* codes = sizeof(Input) == 1 ? reinterpret_cast<char*>(inputs_) : room.reserve(part_.rows * pitch_);
    for (Index row = 0, some; row < part_.rows; row += some) {
      const Index first = (part_.row + row) % count;
      some = std::min(part_.rows - row, count - first);
      windows.gather(Line(windows.window(), (part_.row + row) / count), first, some, group_, codes + row * pitch_,
                     pitch_);
    }
    for (Index row = 0; row < part_.rows && (sizeof(Input) > 1 || flip_ != Tiles::kOffset); row++) {
      for (Index at = row * pitch_, end = at + filter_.depth; at < end; at += 16) {
        widen_codes<Tiles>(reinterpret_cast<const uint8_t*>(codes) + at, flip_, inputs_ + at);
      }
    }
  }

  void multiply_and_finish(const Int8Ending& ending) {
    Tiles tiles;
    const Index channels = filter_.groups * filter_.outputs;
    for (Index first = part_.first; first < part_.last; first += kColumns) {
      const Index columns = std::min(kColumns, part_.last - first), width = round_up(columns, kLanes);
      const Int8Sums sums{sums_, width, part_.row, part_.rows, group_ * filter_.outputs + first, columns};
      start_sums(first, width);
      for (Index at = 0; at < width; at += kPanel) multiply_panel(tiles, ending, sums, first, at);
      if (!filter_.zeros.empty()) subtract_weights_zeros(first, width);
      ending.finish(sums, channels);
    }
  }

 private:
  int32_t* initial() const { return sums_ + part_.rows * kColumns; }
  int32_t* row_totals() const { return initial() + kColumns; }

  // Meanwhile it fetches that part of the result, and of a residual.
  void multiply_panel(Tiles& tiles, const Int8Ending& ending, const Int8Sums& sums, Index first, Index at) const {
    const Index channels = filter_.groups * filter_.outputs, start = sums.row * channels + sums.column + at;
    const auto wanted = [=](const char* matrix, Type type) {
      const Index size = size_of(type);
      return at * size % 64 ? Wanted{} : Wanted{matrix + start * size, channels * size, kPanel * size};
    };
    const Epilogue& epilogue = ending.epilogue;
    const int large = epilogue.large_operand(channels);
    const Int8Product product{
        reinterpret_cast<const int32_t*>(inputs_),
        filter_.padded_depth / Tiles::kTerms,
        pitch_ / Tiles::kTerms,
        filter_.panel(group_, first + at),
        &filter_.grouping_of(group_, first + at),
        initial() + at,
        sums.data + at,
        sums.stride,
        wanted(ending.y, ending.type),
        large < 0 ? Wanted{} : wanted(epilogue.operands[large].data, epilogue.steps[large].operand_type)};
    tiles.multiply(product, part_.rows, std::min(kPanel, sums.stride - at));
  }

  void start_sums(Index first, Index width) const {
    const Index column = group_ * filter_.padded_outputs + first;
    const int32_t *bias = filter_.bias.data() + column, *totals = filter_.sums.data() + column;
    for (Index i = 0; i < width; i += kLanes) words_at(initial() + i) = less_product(bias + i, zero_, totals + i);
  }

  void sum_rows() const {
    for (Index row = 0; row < part_.rows; row++) {
      const Input* inputs = inputs_ + row * pitch_;
      uint32_t total = -static_cast<uint32_t>(filter_.depth) * zero_;
      for (Index i = 0; i < filter_.depth; i++) total += inputs[i];
      row_totals()[row] = total;
    }
  }

  void subtract_weights_zeros(Index first, Index width) const {
    const int32_t* zeros = filter_.zeros.data() + group_ * filter_.padded_outputs + first;
    for (Index row = 0; row < part_.rows; row++) {
      int32_t *sums = sums_ + row * width, total = row_totals()[row];
      for (Index i = 0; i < width; i += kLanes) words_at(sums + i) = less_product(sums + i, total, zeros + i);
    }
  }

  static INLINE IntVec less_product(const int32_t* from, uint32_t factor, const int32_t* others) {
    const auto bits = [](const int32_t* at) { return reinterpret_cast<BitsVec>(IntVec(words_at(at))); };
    return reinterpret_cast<IntVec>(bits(from) - factor * bits(others));
  }

  const Int8Filter& filter_;
  Index group_;
  Tiling::Part part_;
  int32_t flip_, zero_;
  Index pitch_;  // In terms, for an odd number of cache lines of codes.
  Input* inputs_;
  int32_t* sums_;
};

template <class Tiles>
void convolve_with(const Tensor& x, Type type, int32_t zero, const Window& window, const Int8Filter& filter,
                   const Int8Ending& ending) {
  const Windows windows(x, window, filter.inputs, static_cast<char>(zero));
  const Index rows = Line::count(window, x.shape[0]) * window[2].count, words = filter.padded_depth / Tiles::kTerms;
  const Tiling tiling = Tiling::of_gathered_rows(rows, words, filter.outputs, filter.groups, Tiles::kMostRows);
  tiling.each_part([&](Index group, Tiling::Part part) {
    Block8<Tiles> block(filter, group, part, type, zero);
    block.gather(windows);
    block.multiply_and_finish(ending);
  });
}

}  // namespace

void convolve_int8(const Tensor& x, Type type, int32_t zero, const Window& window, const Int8Filter& filter,
                   const Int8Ending& ending) {
  using Shorts = std::conditional_t<ShortDot::kExists, ShortTiles, DotTiles<PairDot>>;  // Else no filter has that form.
  constexpr std::array kByForm{convolve_with<DotTiles<PairDot>>, convolve_with<DotTiles<QuadDot>>,
                               convolve_with<Shorts>, convolve_with<MatrixTiles>};
  kByForm[static_cast<int>(filter.form)](x, type, zero, window, filter, ending);
}

}  // namespace graphrt
