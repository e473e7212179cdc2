// The parts of the matrix product that are for weights of 8 and 16 bits.
#include <array>
#include <utility>

#include "kernels/amx.h"
#include "kernels/codes.h"
#include "kernels/copy.h"
#include "kernels/dot.h"
#include "kernels/tile.h"
#include "kernels/units.h"

namespace graphrt {
namespace {

// Each word of A and of B holds two terms, the first in its low half.
struct Pairs : Floats {
  static constexpr bool kRounds = true;
  static INLINE Vec input(const float* a) { return from_bits(*reinterpret_cast<const uint32_t*>(a) + BitsVec{}); }
  static INLINE void add(Vec& sums, Vec x, Vec w) { BFloatDot::add(sums, x, w); }
};

template <class Terms>
constexpr auto kTiles = []<size_t... i>(std::index_sequence<i...>) {
  return std::array{multiply_tile<Terms, i / kTileVectors + 1, i % kTileVectors + 1, true>...};
}(std::make_index_sequence<kTileRows * kTileVectors>());

template <class Terms>
constexpr auto kKeepingTiles = []<size_t... i>(std::index_sequence<i...>) {
  return std::array{multiply_tile<Terms, kTileRows, i + 1, true, true>...};
}(std::make_index_sequence<kTileVectors>());

// `visit(terms)`, for a format that is widened.
template <class Visit>
INLINE auto with_terms(Format format, Visit visit) {
  return format == Format::kFloat16 ? visit(Halves()) : format == Format::kInt8 ? visit(Bytes()) : visit(BrainHalves());
}

// An even row comes first, and clears the halves of the odd one.
void store_in_pairs(const float* values, const Panels& panels, Index row, Index column) {
  float* to = panels.at(row - row % 2, column);
  const Index width = panels.width_at(column);
  for (Index i = 0; i < width; i += kLanes) {
    const BitsVec bits = bits_of(BFloat16::round(load(values + i)));
    store(to + i, from_bits(row % 2 ? bits_of(load(to + i)) | bits : bits >> 16));
  }
}

void store_row(const float* values, const Panels& panels, Index row, Index column) {
  if (rounds(panels.format)) return store_in_pairs(values, panels, row, column);
  float* to = panels.at(row, column);
  const Index vectors = panels.width_at(column) / kLanes;
  if (panels.format == Format::kInt8) return store_codes(values, vectors * kLanes, reinterpret_cast<char*>(to));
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

// `pack_panel` for pairs, from an even row on, where the columns of `b` are neighbours in memory.
void pack_rows_in_pairs(const Matrix b, const float* factors, float* to, Index width) {
  for (Index row = 0; row < b.rows; row += 2, to += width) {
    const float* from = b.data + row * b.row_stride;
    prefetch_rows(from, b.row_stride * 4, 2, b.columns * 4, kRowsAhead);
    for_vectors(b.columns, [=](Index i, Index lanes) ALWAYS {
      const Vec factor = factors ? load(factors + i, lanes) : splat(1);
      const Vec second = row + 1 < b.rows ? load(from + b.row_stride + i, lanes) * factor : Vec{};
      store(to + i, BFloatDot::interleave(load(from + i, lanes) * factor, second));
    });
  }
}

// The same where its rows are. Those are pairs as soon as they are rounded.
void pack_columns_in_pairs(const Matrix b, const float* factors, float* to, Index width) {
  constexpr Index kWords = 64;
  alignas(64) float room[kLanes][kWords];
  for (Index column = 0; column < width; column += kLanes) {
    for (Index done = 0; done < b.rows; done += 2 * kWords) {
      const Index count = std::min(2 * kWords, b.rows - done);
      for (Index i = 0; i < kLanes; i++) {
        const bool exists = column + i < b.columns;
        const float factor = factors && exists ? factors[column + i] : 1;
        const float* from = exists ? b.data + (column + i) * b.column_stride + done : nullptr;
        for_vectors(count, [&](Index at, Index lanes) ALWAYS {
          store_halves(room[i] + at / 2,
                       BFloatDot::narrow(from ? keep(load(from + at, lanes) * factor, lanes, 0) : Vec{}));
        });
      }
      transpose(room[0], kWords, to + done / 2 * width + column, width, ceil_div(count, 2), kLanes);
    }
  }
}

// A copy of `a` as evenly spaced rows of pairs, which end in zeros. It lasts until this thread's next call.
Words rounded_rows(const Rows& a, Index words) {
  thread_local Scratch<float> room;
  const Index pitch = odd_pitch(words), length = a.is_rounded ? 2 * a.length : a.length;
  float* const first = room.reserve(round_up(a.count, kSide) * pitch);
  const Index count = a.count, whole = a.runs * length;
  uint16_t* const halves = reinterpret_cast<uint16_t*>(first);
  for (Index i = 0; whole < 2 * words && i < count; i++) {
    for (Index at = whole / 2; at < words; at += kLanes) store(first + i * pitch + at, Vec{});
  }
  for (Index run = 0; run < a.runs; run++) {
    const float* const* starts = a.starts + run * count;
    uint16_t* to = halves + run * length;
    for (Index i = 0; i < count; i++, to += 2 * pitch) {
      a.is_rounded ? void(std::memcpy(to, starts[i], 2 * length)) : round_run(starts[i], length, to);
    }
  }
  return {first, pitch};
}

}  // namespace

Format rounded_format() {
  return unit() == Unit::kTiles ? Format::kTiles : unit() == Unit::kDots ? Format::kPairs : Format::kFloat32;
}

Index tile_rows(Format format) { return format == Format::kTiles ? kBlockSide : kTileRows; }

Vec widened_vector_at(const Panels& panels, Index row, Index column, Index lane) {
  const Vec weights = with_terms(panels.format, [&](auto terms) {
    return terms.weights(panels.at(row, column), lane / kLanes, panels.width_at(column) / kLanes);
  });
  return panels.factors(column) ? weights * load(panels.factors(column) + lane) : weights;
}

TileFunction narrow_tile(Format format, Index shape) {
  if (format == Format::kPairs) return kTiles<Pairs>[shape];
  return with_terms(format, [=](auto terms) { return kTiles<decltype(terms)>[shape]; });
}

TileFunction keeping_tile(Format format, Index vectors) {
  return with_terms(format, [=](auto terms) { return kKeepingTiles<decltype(terms)>[vectors - 1]; });
}

// A few rows at a time are packed as floats, and then narrowed.
void pack_narrow_panel(const Matrix& b, const float* factors, const Panels& panels, Index first_row, Index column) {
  constexpr Index kRows = 64;
  alignas(64) float room[kRows * kPanel];
  const Index columns = std::min(kPanel, b.columns - column);
  if (factors) factors += column;
  if (rounds(panels.format) && first_row + b.rows + 1 >= panels.depth) {  // The padding down to a whole tile.
    const Index width = panels.width_at(column);
    std::fill(panels.at(round_up(panels.depth, 2), column), panels.at(0, column) + panels.column_words() * width, 0.f);
  }
  if (rounds(panels.format) && first_row % 2 == 0 && (b.column_stride == 1 || b.row_stride == 1)) {
    const Matrix part{b.data + column * b.column_stride, b.rows, columns, b.row_stride, b.column_stride};
    const auto pack_pairs = b.column_stride == 1 ? pack_rows_in_pairs : pack_columns_in_pairs;
    return pack_pairs(part, factors, panels.at(first_row, column), panels.width_at(column));
  }
  if (panels.format == Format::kInt8) {
    std::fill_n(panels.factors(column), panels.width_at(column), 1.f);
    if (factors) std::copy_n(std::exchange(factors, nullptr), columns, panels.factors(column));
  }
  for (Index done = 0; done < b.rows; done += kRows) {
    const Matrix some{b.data + done * b.row_stride + column * b.column_stride, std::min(kRows, b.rows - done), columns,
                      b.row_stride, b.column_stride};
    const Panels wide{room, some.rows, columns};
    pack_panel(some, factors, wide, 0, 0);
    for (Index row = 0; row < some.rows; row++) store_row(wide.at(row, 0), panels, first_row + done + row, column);
  }
}

Rows in_pairs(const Rows& a) {
  if (a.is_rounded) return a;
  thread_local Scratch<const float*> pointers;
  const Index words = ceil_div(a.runs * a.length, 2);
  const Words rows = rounded_rows(a, words);
  const float** starts = pointers.reserve(a.count);
  for (Index i = 0; i < a.count; i++) starts[i] = rows.data + i * rows.pitch;
  return {starts, a.count, 1, words, true};
}

void multiply_on_tiles(const Rows& a, const Panels& b, Index first, Index last, const Sums& c) {
  const Words rows = rounded_rows(a, b.column_words());
  MatrixUnit unit;
  for (Index start = first; start < last; start += kPanel) {
    const auto take = [&](Index row, Index count, Index column, const float* found) ALWAYS {
      const Index at = start + column, left = last - at;
      float* const to = c.data + row * c.stride;
      const Vec bias = c.bias ? load(c.bias + at, left) : Vec{};
      Vec sums[1][kSide] = {};
      for (Index i = 0; i < count; i++) {
        sums[0][i] = load(found + i * kBlockSide) + (c.adds ? load(to + i * c.stride + at, left) : bias);
      }
      finish_pixels(sums, c.finish.from(row), count, at, left, to, c.stride);
    };
    multiply_on_tiles<false>(unit, rows, {b.at(0, start), b.width_at(start)}, a.count, b.column_words(),
                             std::min(kPanel, last - start), take);
  }
}

}  // namespace graphrt
