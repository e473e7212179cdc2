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

struct Int8Product {
  const int32_t* x;
  Index words, pitch;  // Of each row of `x`.
  const int8_t* w;
  const Int8Filter::Crowding* crowding;
  const int32_t* initial;
  int32_t* sums;
  Index stride;
  uintptr_t ahead;  // The next panel is fetched meanwhile, a share by each tile.
  Index ahead_step;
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

// A micro-kernel whose tile of sums stays in vector registers. `meanwhile(row, rows)` comes before each whole one.
template <class Tiles>
struct InRegisters {
  template <class Meanwhile>
  void multiply(Int8Product tile, Index rows, Index width, Meanwhile meanwhile) const {
    static constexpr auto kFunctions = []<size_t... i>(std::index_sequence<i...>) {
      return std::array{Tiles::template tile<i / kTileVectors + 1, i % kTileVectors + 1>...};
    }(std::make_index_sequence<Tiles::kMostRows * kTileVectors>());
    constexpr Index kRows = Tiles::kMostRows;
    tile.ahead = reinterpret_cast<uintptr_t>(tile.w + width * tile.words * Tiles::kTerms);
    tile.ahead_step = std::min<Index>(64, ceil_div(kPanel * Tiles::kTerms, ceil_div(rows, kRows)));
    for (Index row = 0; row < rows; row += kRows) {
      const Index some = std::min(kRows, rows - row);
      if (some == kRows) meanwhile(row, kRows);
      kFunctions[(some - 1) * kTileVectors + width / kLanes - 1](tile);
      tile.x += kRows * tile.pitch, tile.sums += kRows * tile.stride, tile.ahead += tile.ahead_step * tile.words;
    }
  }
};

template <class Dot>
struct DotTiles : Dot, InRegisters<DotTiles<Dot>> {
  static constexpr Index kMostRows = kTileRows;

  template <int kRows, int kVectors>
  static void tile(const Int8Product& given) {
    Int8Product tile = given;
    IntVec sums[kRows][kVectors];
    EACH_SUM(sums[row][v] = words_at(tile.initial + v * kLanes));
    for (Index k = 0; k < tile.words; k++, tile.ahead += tile.ahead_step) {
      __builtin_prefetch(reinterpret_cast<const void*>(tile.ahead), 0, 2);
      IntVec weights[kVectors];
      UNROLL
      for (int v = 0; v < kVectors; v++, tile.w += kLanes * Dot::kTerms) weights[v] = Dot::load(tile.w);
      EACH_SUM(Dot::add(sums[row][v], tile.x[row * tile.pitch + k] + IntVec{}, weights[v]));
    }
    EACH_SUM(words_at(tile.sums + row * tile.stride + v * kLanes) = sums[row][v]);
  }
};

// It takes four words at a time, and widens the 16-bit sums after all four, or after each two where the panel's weights
// are crowded. Those sums take half of the registers.
struct ShortTiles : ShortDot, InRegisters<ShortTiles> {
  static constexpr Index kMostRows = kTileRows / 2;

  template <int kRows, int kVectors>
  static void tile(const Int8Product& given) {
    Int8Product tile = given;
    const uint8_t* is_crowded = tile.crowding->is_crowded.data();
    IntVec sums[kRows][kVectors], shorts[kRows][kVectors];
    EACH_SUM(sums[row][v] = words_at(tile.initial + v * kLanes));
    const auto take = [&](Index k, bool starts) ALWAYS {
      if (k % 2 == 0) __builtin_prefetch(reinterpret_cast<const void*>(tile.ahead += 2 * tile.ahead_step), 0, 2);
      IntVec weights[kVectors], x;
      UNROLL
      for (int v = 0; v < kVectors; v++) weights[v] = load(tile.w + (k * kVectors + v) * kLanes * kTerms);
      EACH_SUM(if (v == 0) x = tile.x[row * tile.pitch + k] + IntVec{};
               starts ? start(shorts[row][v], x, weights[v]) : add(shorts[row][v], x, weights[v]));
    };
    for (Index left = tile.words; left > 0; left -= 4, tile.x += 4, tile.w += 4 * kVectors * kLanes * kTerms) {
      take(0, true), take(1, false);
      if (*is_crowded++) {
        EACH_SUM(widen(sums[row][v], shorts[row][v]));
        take(2, true);
      } else {
        take(2, false);
      }
      take(3, false);
      EACH_SUM(widen(sums[row][v], shorts[row][v]));
    }
    EACH_SUM(words_at(tile.sums + row * tile.stride + v * kLanes) = sums[row][v]);
    for (const auto [term, column, weight] : tile.crowding->spills) {
      UNROLL
      for (int row = 0; row < kRows; row++) {
        const uint8_t input = reinterpret_cast<const uint8_t*>(given.x + row * tile.pitch)[term];
        reinterpret_cast<uint32_t*>(tile.sums)[row * tile.stride + column] += input * weight;
      }
    }
  }
};

#undef EACH_SUM

struct MatrixTiles {
  using Input = uint8_t;
  static constexpr int kTerms = 4, kOffset = 0;
  static constexpr Index kMostRows = kBlockSide;

  template <class Meanwhile>
  void multiply(const Int8Product& block, Index rows, Index width, Meanwhile meanwhile) {
    meanwhile(0, rows);
    const Words x{reinterpret_cast<const float*>(block.x), block.pitch},
        w{reinterpret_cast<const float*>(block.w), width};
    multiply_on_tiles<true>(unit, x, w, rows, block.words, width, [&](Index row, Index column, Vec sums) {
      const BitsVec initial = reinterpret_cast<BitsVec>(IntVec(words_at(block.initial + column)));
      words_at(block.sums + row * block.stride + column) = reinterpret_cast<IntVec>(bits_of(sums) + initial);
    });
  }

  MatrixUnit unit;
};

}  // namespace graphrt
