// Intel's matrix unit, AMX. A tile is a square of 32-bit words, each of which holds two bfloat16 terms, four 8-bit
// terms, or a sum. The panels of the dot products are already in the layout that it loads.
//
// Only the AVX-512 build has the instructions, as assembly, which needs no compiler flag. In the others a stand-in does
// the same arithmetic on tiles as wide as their vectors, so that any machine can test the code around it.
#pragma once

#include <algorithm>

#include "base/halves.h"

namespace graphrt {

constexpr Index kSide = kLanes;

#if defined(__AVX512F__)
constexpr bool kHasTileInstructions = true;

// Hold one around each task: another library on this thread may have shaped the tiles otherwise since the last.
class MatrixUnit {
 public:
  MatrixUnit() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, unused[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~MatrixUnit() { asm volatile("tilerelease"); }

  template <int kTile>
  INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }

  template <int kTile>
  INLINE void load(const float* from, Index pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(pitch * 4), "i"(kTile) : "memory");
  }

  template <int kTile>
  INLINE void store(float* to, Index pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(pitch * 4), "i"(kTile) : "memory");
  }

  // c[i][j] += the dot product of the words a[i][k] and b[k][j], for each k. Integers are uint8 by int8.
  template <bool kIntegers, int kC, int kA, int kB>
  INLINE void add() {
    if constexpr (kIntegers) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
    }
  }
};
#else
constexpr bool kHasTileInstructions = false;

class MatrixUnit {
 public:
  template <int kTile>
  void clear() {
    for (Vec& row : tiles_[kTile]) row = Vec{};
  }

  template <int kTile>
  void load(const float* from, Index pitch) {
    for (Index row = 0; row < kSide; row++) tiles_[kTile][row] = graphrt::load(from + row * pitch);
  }

  template <int kTile>
  void store(float* to, Index pitch) {
    for (Index row = 0; row < kSide; row++) graphrt::store(to + row * pitch, tiles_[kTile][row]);
  }

  template <bool kIntegers, int kC, int kA, int kB>
  void add() {
    for (Index row = 0; row < kSide; row++) {
      (kIntegers ? add_integers : add_floats)(tiles_[kC][row], bits_of(tiles_[kA][row]), tiles_[kB]);
    }
  }

 private:
  // The hardware sums the words' first terms, and their second ones, each by themselves.
  static void add_floats(Vec& sums, BitsVec a, const Vec* b) {
    Vec first{}, second{};
    for (Index k = 0; k < kSide; k++) {
      first += from_bits((a[k] + BitsVec{}) << 16) * from_bits(bits_of(b[k]) << 16);
      second += from_bits((a[k] + BitsVec{}) & 0xFFFF0000u) * from_bits(bits_of(b[k]) & 0xFFFF0000u);
    }
    sums += first + second;
  }

  static void add_integers(Vec& sums, BitsVec a, const Vec* b) {
    for (Index k = 0; k < kSide; k++) {
      for (int shift = 0; shift < 32; shift += 8) {
        const IntVec weights = reinterpret_cast<IntVec>(bits_of(b[k]) << (24 - shift)) >> 24;
        sums = from_bits(bits_of(sums) + (a[k] >> shift & 255) * reinterpret_cast<BitsVec>(weights));
      }
    }
  }

  Vec tiles_[8][kSide];
};
#endif

// The micro-kernel: two tiles of sums down by two across, which leaves two for each operand.
constexpr Index kBlockSide = 2 * kSide;

// A matrix of words. Its rows and columns can be read up to a whole number of tiles.
struct Words {
  const float* data;
  Index pitch;
};

// The sums of up to kBlockSide `rows` by `columns`, over `depth` words, which are whole tiles.
template <bool kIntegers>
void multiply_block(MatrixUnit& unit, Words a, Words b, Index rows, Index depth, Index columns,
                    float (&sums)[kBlockSide][kBlockSide]) {
  const bool tall = rows > kSide, wide = columns > kSide;
  unit.clear<0>(), unit.clear<1>(), unit.clear<2>(), unit.clear<3>();
  for (Index k = 0; k < depth; k += kSide) {
    unit.load<4>(a.data + k, a.pitch), unit.load<6>(b.data + k * b.pitch, b.pitch), unit.add<kIntegers, 0, 4, 6>();
    if (wide) unit.load<7>(b.data + k * b.pitch + kSide, b.pitch), unit.add<kIntegers, 1, 4, 7>();
    if (tall) unit.load<5>(a.data + kSide * a.pitch + k, a.pitch), unit.add<kIntegers, 2, 5, 6>();
    if (tall && wide) unit.add<kIntegers, 3, 5, 7>();
  }
  unit.store<0>(sums[0], kBlockSide);
  if (wide) unit.store<1>(sums[0] + kSide, kBlockSide);
  if (tall) unit.store<2>(sums[kSide], kBlockSide);
  if (tall && wide) unit.store<3>(sums[kSide] + kSide, kBlockSide);
}

// A block of A times one panel of `columns`. `take(row, rows, column, sums)` gets each of the product's
// tiles, whose rows are kBlockSide apart.
template <bool kIntegers, class Take>
INLINE void multiply_on_tiles(MatrixUnit& unit, Words a, Words panel, Index rows, Index depth, Index columns,
                              Take take) {
  alignas(64) float sums[kBlockSide][kBlockSide];
  for (Index column = 0; column < columns; column += kBlockSide) {
    for (Index row = 0; row < rows; row += kBlockSide) {
      const Index down = std::min(kBlockSide, rows - row), across = std::min(kBlockSide, columns - column);
      multiply_block<kIntegers>(unit, {a.data + row * a.pitch, a.pitch}, {panel.data + column, panel.pitch}, down,
                                depth, across, sums);
      for (Index i = 0; i < down; i += kSide) {
        for (Index j = 0; j < across; j += kSide) take(row + i, std::min(kSide, down - i), column + j, sums[i] + j);
      }
    }
  }
}

}  // namespace graphrt
