// The parts of the matrix product that are for weights of 16 bits.
#include <array>
#include <utility>

#include "kernels/dot.h"
#include "kernels/tile.h"

namespace graphrt {
namespace {

struct Halves : Floats {
  static constexpr Index kWords = kLanes / 2;
  static INLINE Vec weights(const float* row, Index v, Index) { return Float16::widen(load_halves(row + v * kWords)); }
};

// Each two vectors of a row share their words, the first in the low halves. Widening is then one instruction.
struct BrainHalves : Halves {
  static INLINE Vec weights(const float* row, Index v, Index vectors) {
    if ((v | 1) == vectors) return BFloat16::widen(load_halves(row + v * kWords));
    const BitsVec both = bits_of(load(row + v / 2 * kLanes));
    return from_bits(v % 2 ? both & 0xFFFF0000u : both << 16);
  }
};

// Each word of A and of B holds two terms, the first in its low half.
struct Pairs : Floats {
  static INLINE Vec input(const float* a) { return from_bits(*reinterpret_cast<const uint32_t*>(a) + BitsVec{}); }
  static INLINE void add(Vec& sums, Vec x, Vec w) { BFloatDot::add(sums, x, w); }
};

template <class Terms>
constexpr auto kTiles = []<size_t... i>(std::index_sequence<i...>) {
  return std::array{multiply_tile<Terms, i / kTileVectors + 1, i % kTileVectors + 1, true>...};
}(std::make_index_sequence<kTileRows * kTileVectors>());

// Each writes only its own half of the words, since another thread may be writing the other.
void store_in_pairs(const float* values, const Panels& panels, Index row, Index column) {
  auto* to = reinterpret_cast<uint16_t*>(panels.at(row - row % 2, column)) + row % 2;
  const bool is_alone = row % 2 == 0 && row + 1 == panels.depth;
  for (Index i = 0, width = panels.width_at(column); i < width; i += kLanes) {
    const HalfVec halves = BFloat16::narrow(load(values + i));
    for (Index lane = 0; lane < kLanes; lane++, to += 2) {
      to[0] = halves[lane];
      if (is_alone) to[1] = 0;
    }
  }
}

void store_row(const float* values, const Panels& panels, Index row, Index column) {
  if (panels.format == Format::kRoundedPairs) return store_in_pairs(values, panels, row, column);
  float* to = panels.at(row, column);
  const Index vectors = panels.width_at(column) / kLanes;
  for (Index v = 0; v < vectors; v++, values += kLanes, to += kLanes / 2) {
    if (panels.format == Format::kFloat16) {
      store_halves(to, Float16::narrow(load(values)));
    } else if ((v | 1) == vectors) {
      store_halves(to, BFloat16::narrow(load(values)));
    } else if (v % 2 == 0) {
      const BitsVec first = bits_of(BFloat16::round(load(values))),
                    second = bits_of(BFloat16::round(load(values + kLanes)));
      store(to, from_bits(first >> 16 | second));
    }
  }
}

// It may write up to a vector too many. Pairs end with a zero, in case the depth is odd.
void round_run(const float* from, Index length, Format format, float* row, Index place) {
  if (format == Format::kRounded) {
    for_vectors(length, [=](Index i, Index lanes) { store(row + place + i, BFloat16::round(load(from + i, lanes))); });
    return;
  }
  uint16_t* to = reinterpret_cast<uint16_t*>(row) + place;
  for_vectors(length, [=](Index i, Index lanes) { store_halves(to + i, BFloat16::narrow(load(from + i, lanes))); });
  to[length] = 0;
}

}  // namespace

Format rounded_format() { return BFloatDot::available() ? Format::kRoundedPairs : Format::kRounded; }
bool has_rounded_pairs() { return BFloatDot::kStandsIn || BFloatDot::available(); }

Vec vector_at(const Panels& panels, Index row, Index column, Index lane) {
  const float* start = panels.at(row, column);
  if (panels.format == Format::kFloat32) return load(start + lane);
  if (panels.format == Format::kFloat16) return Halves::weights(start, lane / kLanes, 0);
  return BrainHalves::weights(start, lane / kLanes, panels.width_at(column) / kLanes);
}

TileFunction half_tile(Format format, Index shape) {
  if (format == Format::kRoundedPairs) return kTiles<Pairs>[shape];
  return format == Format::kFloat16 ? kTiles<Halves>[shape] : kTiles<BrainHalves>[shape];
}

// A few rows at a time are packed as floats, and then narrowed.
void pack_half_panel(const Matrix& b, const float* factors, const Panels& panels, Index first_row, Index column) {
  constexpr Index kRows = 64;
  alignas(64) float room[kRows * kPanel];
  const Index columns = std::min(kPanel, b.columns - column);
  for (Index done = 0; done < b.rows; done += kRows) {
    const Matrix some{b.data + done * b.row_stride + column * b.column_stride, std::min(kRows, b.rows - done), columns,
                      b.row_stride, b.column_stride};
    const Panels wide{room, some.rows, columns};
    pack_panel(some, factors ? factors + column : nullptr, wide, 0, 0);
    for (Index row = 0; row < some.rows; row++) store_row(wide.at(row, 0), panels, first_row + done + row, column);
  }
}

const float* widened_rows(const Panels& b, Index first_row, Index rows, Index column) {
  thread_local Scratch<float> room;
  const Index width = b.width_at(column);
  const float* from = b.at(first_row, column);
  float* to = room.reserve(rows * width);
  auto widen = [=](Index vectors) __attribute__((always_inline)) {
    for (Index at = 0; at < rows * width; at += vectors * kLanes) {
      for (Index v = 0; v < vectors; v++) store(to + at + v * kLanes, BrainHalves::weights(from + at / 2, v, vectors));
    }
  };
  width == kPanel ? widen(kTileVectors) : widen(width / kLanes);
  return to;
}

Rows rounded_rows(const Rows& a, Format format) {
  thread_local Scratch<float> room;
  thread_local Scratch<const float*> pointers;
  const Index depth = a.runs * a.length, words = format == Format::kRounded ? depth : ceil_div(depth, 2);
  const Index pitch = (round_up(words, 16) + 16) | 16;  // An odd number of cache lines, with one to spare.
  float* row = room.reserve(a.count * pitch);
  const float** starts = pointers.reserve(a.count);
  for (Index i = 0; i < a.count; i++, row += pitch) {
    for (Index run = 0; run < a.runs; run++)
      round_run(a.starts[run * a.count + i], a.length, format, row, run * a.length);
    starts[i] = row;
  }
  return {starts, a.count, 1, words};
}

}  // namespace graphrt
