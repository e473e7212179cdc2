// The micro-kernels of the 8-bit product. Each states the terms that a word holds and the rows that it takes at once,
// and multiplies a block of rows by one panel.
#pragma once

#include <array>
#include <utility>

#include "kernels/amx.h"
#include "kernels/dot.h"
#include "kernels/int8.h"
#include "kernels/panels.h"

namespace graphrt {

// A part of a matrix that is read or written after the product, and is worth fetching meanwhile.
struct Wanted {
  const char* first = nullptr;
  Index stride = 0, bytes = 0;  // Of each row.

  INLINE void fetch(Index row, Index rows) const {
    if (first) prefetch_rows(first, stride, rows, bytes, row);
  }
};

struct Int8Product {
  const int32_t* x;
  Index words, pitch;  // Of each row of `x`.
  const int8_t* w;
  const Grouping* grouping;
  const int32_t* initial;
  int32_t* sums;
  Index stride;
  Wanted result, residual;
  uintptr_t ahead = 0;  // The next panel is fetched meanwhile, a share by each tile.
  Index ahead_step = 0;
};

template <int kRows, int kVectors, class Visit>
INLINE void each_sum(Visit visit) {
  UNROLL
  for (int i = 0; i < kRows * kVectors; i++) visit(i / kVectors, i % kVectors);
}

#define EACH_SUM(statement) each_sum<kRows, kVectors>([&](int row, int v) ALWAYS { statement; })

INLINE UnalignedIntVec& words_at(const int32_t* at) {
  return *reinterpret_cast<UnalignedIntVec*>(const_cast<int32_t*>(at));
}

INLINE IntVec wrapping_sum(IntVec a, IntVec b) {
  return reinterpret_cast<IntVec>(reinterpret_cast<BitsVec>(a) + reinterpret_cast<BitsVec>(b));
}

// A micro-kernel whose tile of sums stays in vector registers.
template <class Tiles>
struct InRegisters {
  void multiply(Int8Product tile, Index rows, Index width) const {
    static constexpr auto kFunctions = []<size_t... i>(std::index_sequence<i...>) {
      return std::array{down_panel<i / kTileVectors + 1, i % kTileVectors + 1>...};
    }(std::make_index_sequence<Tiles::kMostRows * kTileVectors>());
    constexpr Index kRows = Tiles::kMostRows;
    tile.ahead = reinterpret_cast<uintptr_t>(tile.w + width * tile.words * Tiles::kTerms);
    tile.ahead_step = std::min<Index>(64, ceil_div(kPanel * Tiles::kTerms, ceil_div(rows, kRows)));
    kFunctions[(kRows - 1) * kTileVectors + width / kLanes - 1](tile, rows - rows % kRows);
    if (const Index rest = rows % kRows) kFunctions[(rest - 1) * kTileVectors + width / kLanes - 1](tile, rest);
  }

 private:
  template <int kRows, int kVectors>
  static void down_panel(Int8Product& tile, Index rows) {
    for (Index row = 0; row < rows; row += kRows) {
      if (kRows == Tiles::kMostRows) tile.result.fetch(row, kRows), tile.residual.fetch(row, kRows);
      Tiles::template tile<kRows, kVectors>(tile);
      tile.x += kRows * tile.pitch, tile.sums += kRows * tile.stride, tile.ahead += tile.ahead_step * tile.words;
    }
  }
};

// The words of a row are a multiple of kWordsAtOnce.
template <class Dot, int kWordsAtOnce = 1>
struct DotTiles : Dot, InRegisters<DotTiles<Dot, kWordsAtOnce>> {
  static constexpr Index kMostRows = kTileRows;

  template <int kRows, int kVectors>
  static INLINE void tile(const Int8Product& given) {
    Int8Product tile = given;
    IntVec sums[kRows][kVectors];
    EACH_SUM(sums[row][v] = words_at(tile.initial + v * kLanes));
    const int32_t* rows[kRows];
    UNROLL
    for (int row = 0; row < kRows; row++) rows[row] = tile.x + row * tile.pitch;
    for (Index k = 0; k < tile.words; k += kWordsAtOnce) {
      UNROLL
      for (int i = 0; i < kWordsAtOnce; i++) {
        if (i % 4 == 0) prefetch(tile.ahead += std::min(kWordsAtOnce, 4) * tile.ahead_step);
        IntVec weights[kVectors], x;
        UNROLL
        for (int v = 0; v < kVectors; v++, tile.w += kLanes * Dot::kTerms) weights[v] = Dot::load(tile.w);
        EACH_SUM(if (v == 0) x = rows[row][k + i] + IntVec{}; Dot::add(sums[row][v], x, weights[v]));
      }
    }
    EACH_SUM(words_at(tile.sums + row * tile.stride + v * kLanes) = sums[row][v]);
  }
};

// It widens its sums of 16 bits after each group of words. Those sums take half of the registers.
struct ShortTiles : ShortDot, InRegisters<ShortTiles> {
  static constexpr Index kMostRows = kTileRows / 2;

  // Where a tile has got to.
  template <int kRows>
  struct Cursor {
    const int32_t* x[kRows];
    const uint16_t* words;
    const int8_t* w;
    uintptr_t ahead;
    Index ahead_step;
  };

  template <int kWords, int kRows, int kVectors>
  static INLINE void sum_groups(Index count, Cursor<kRows>& at, IntVec (&sums)[kRows][kVectors]) {
    for (const uint16_t* end = at.words + count * kWords; at.words != end; at.words += kWords) {
      prefetch(at.ahead += kWords * at.ahead_step);
      IntVec shorts[kRows][kVectors];
      UNROLL
      for (int i = 0; i < kWords; i++) {
        const Index word = at.words[i];
        IntVec weights[kVectors], x;
        UNROLL
        for (int v = 0; v < kVectors; v++, at.w += kLanes * kTerms) weights[v] = load(at.w);
        EACH_SUM(if (v == 0) x = at.x[row][word] + IntVec{};
                 i == 0 ? start(shorts[row][v], x, weights[v]) : add(shorts[row][v], x, weights[v]));
      }
      EACH_SUM(widen(sums[row][v], shorts[row][v]));
    }
  }

  template <int kRows, int kVectors>
  static INLINE void tile(const Int8Product& tile) {
    const Grouping& grouping = *tile.grouping;
    Cursor<kRows> at{{}, grouping.words.data(), tile.w, tile.ahead, tile.ahead_step};
    IntVec sums[kRows][kVectors];
    EACH_SUM(at.x[row] = tile.x + row * tile.pitch; sums[row][v] = words_at(tile.initial + v * kLanes));
    sum_groups<4>(grouping.fours, at, sums), sum_groups<2>(grouping.twos, at, sums),
        sum_groups<1>(grouping.ones, at, sums);
    int32_t* const to = tile.sums;
    const Index stride = tile.stride;
    EACH_SUM(words_at(to + row * stride + v * kLanes) = sums[row][v]);
    for (const auto [term, column, weight] : grouping.spills) {
      UNROLL
      for (int row = 0; row < kRows; row++) {
        reinterpret_cast<uint32_t*>(to)[row * stride + column] +=
            reinterpret_cast<const uint8_t*>(at.x[row])[term] * weight;
      }
    }
  }
};

#undef EACH_SUM

struct MatrixTiles {
  using Input = uint8_t;
  static constexpr int kTerms = 4, kOffset = 0;
  static constexpr Index kMostRows = kBlockSide;

  void multiply(const Int8Product& block, Index rows, Index width) {
    block.result.fetch(0, rows), block.residual.fetch(0, rows);
    const Words x{reinterpret_cast<const float*>(block.x), block.pitch},
        w{reinterpret_cast<const float*>(block.w), width};
    const auto take = [&](Index row, Index count, Index column, const float* sums) {
      for (Index i = 0; i < count; i++) {
        words_at(block.sums + (row + i) * block.stride + column) =
            wrapping_sum(reinterpret_cast<IntVec>(load(sums + i * kBlockSide)), words_at(block.initial + column));
      }
    };
    multiply_on_tiles<true>(unit, x, w, rows, block.words, width, take);
  }

  MatrixUnit unit;
};

}  // namespace graphrt
