#include "kernels/gguf.h"

#include <bit>
#include <cmath>

#include "base/halves.h"
#include "base/threads.h"
#include "kernels/codes.h"
#include "kernels/gemm.h"
#include "kernels/panels.h"
#include "kernels/tiling.h"

namespace graphrt {
namespace {

constexpr Index kFewRows = 4;  // For more, the decoded weights are worth packing.

using Bytes = uint8_t __attribute__((vector_size(16)));
using Data = const uint8_t*;

// Sixteen numbers: code * scale + shift. A code has 128 added to it. Each format is a function that gives those of a
// block from number `i` on.
struct Run {
  Bytes codes;
  float scale, shift = 0;
};

INLINE float half(Data at) {
  uint16_t bits;
  std::memcpy(&bits, at, sizeof bits);
  return Float16::widen(HalfVec{bits})[0];
}

// Each `run` bytes give the codes in all their lowest bits, then those in their next bits, and so on.
INLINE Bytes codes(Data data, int bits, int run, int i) {
  const int planes = 8 / bits;
  Bytes bytes;
  std::memcpy(&bytes, data + i / (run * planes) * run + i % run, sizeof bytes);
  const uint8_t mask = (1 << bits) - 1;
  return bytes >> i / run % planes * bits & mask;
}

INLINE Bytes five_bits(Data data, int i) {
  const Bytes pair{data[i / 8], data[i / 8 + 1]}, places{1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  const Bytes spread = shuffle(pair, pair, Bytes{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1});
  return codes(data + 4, 4, 16, i) | (reinterpret_cast<Bytes>((spread & places) != 0) & 16);
}

INLINE Run q4_0(Data b, int i) { return {codes(b + 2, 4, 16, i) + 120, half(b)}; }
INLINE Run q4_1(Data b, int i) { return {codes(b + 4, 4, 16, i) + 128, half(b), half(b + 2)}; }
INLINE Run q5_0(Data b, int i) { return {five_bits(b + 2, i) + 112, half(b)}; }
INLINE Run q5_1(Data b, int i) { return {five_bits(b + 4, i) + 128, half(b), half(b + 2)}; }
INLINE Run q8_0(Data b, int i) { return {codes(b + 2, 8, 16, i) + 128, half(b)}; }

INLINE Run iq4_nl(Data b, int i) {
  const Bytes levels{1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
  return {shuffle(levels, levels, codes(b + 2, 4, 16, i)), half(b)};
}

INLINE Run mxfp4(Data b, int i) {
  const Bytes doubled{128, 129, 130, 131, 132, 134, 136, 140, 128, 127, 126, 125, 124, 122, 120, 116};
  const float scale = b[0] == 255 ? NAN : std::bit_cast<float>(b[0] << 23) / 2;
  return {shuffle(doubled, doubled, codes(b + 1, 4, 16, i)), scale};
}

INLINE Run q2_k(Data b, int i) {
  return {codes(b + 16, 2, 32, i) + 128, half(b + 80) * (b[i / 16] & 15), -half(b + 82) * (b[i / 16] >> 4)};
}

INLINE Run q3_k(Data b, int i) {
  const int j = i / 16, factor = (b[96 + j % 8] >> j / 8 * 4 & 15) | (b[104 + j % 4] >> j / 4 * 2 & 3) << 4;
  return {(codes(b + 32, 2, 32, i) | codes(b, 1, 32, i) << 2) + 124, half(b + 108) * (factor - 32)};
}

// Eight 6-bit factors for the scale, and eight for the shift. The last four take their top bits from the first four.
INLINE Run with_factors(Bytes low, Data b, int i) {
  const int j = i / 32;
  const int scale = j < 4 ? b[4 + j] & 63 : (b[8 + j] & 15) | b[j] >> 6 << 4;
  const int shift = j < 4 ? b[8 + j] & 63 : b[8 + j] >> 4 | b[4 + j] >> 6 << 4;
  return {low + 128, half(b) * scale, -half(b + 2) * shift};
}

INLINE Run q4_k(Data b, int i) { return with_factors(codes(b + 16, 4, 32, i), b, i); }
INLINE Run q5_k(Data b, int i) { return with_factors(codes(b + 48, 4, 32, i) | codes(b + 16, 1, 32, i) << 4, b, i); }

INLINE Run q6_k(Data b, int i) {
  const int factor = static_cast<int8_t>(b[192 + i / 16]);
  return {(codes(b, 4, 64, i) | codes(b + 128, 2, 32, i) << 4) + 96, half(b + 208) * factor};
}

template <Run kRun(Data, int), int kNumbers, int kBytes>
void decode(Data __restrict blocks, Index count, float* __restrict to) {
  for (; count > 0; count--, blocks += kBytes, to += kNumbers) {
    UNROLL
    for (int i = 0; i < kNumbers; i += 16) {
      const Run run = kRun(blocks, i);
      ByteVec parts[16 / kLanes];
      std::memcpy(parts, &run.codes, sizeof parts);
      UNROLL
      for (int part = 0; part < 16 / kLanes; part++) {
        store(to + i + part * kLanes, __builtin_convertvector(widen(parts[part]) - 128, Vec) * run.scale + run.shift);
      }
    }
  }
}

template <Run kRun(Data, int), int kNumbers, int kBytes>
constexpr GgufFormat kFormat{kNumbers, kBytes, decode<kRun, kNumbers, kBytes>};

// `count` is a multiple of 32.
float dot(const float* a, const float* b, Index count) {
  Vec sums[32 / kLanes] = {}, total{};
  for (Index i = 0; i < count; i += 32) {
    UNROLL
    for (Index v = 0; v < 32 / kLanes; v++) sums[v] += load(a + i + v * kLanes) * load(b + i + v * kLanes);
  }
  UNROLL
  for (const Vec sum : sums) total += sum;
  return sum_lanes(total);
}

}  // namespace

std::optional<GgufFormat> find_gguf_format(std::string_view name) {
  static constexpr std::pair<std::string_view, GgufFormat> kFormats[] = {
      {"q4_0", kFormat<q4_0, 32, 18>},   {"q4_1", kFormat<q4_1, 32, 20>},   {"q5_0", kFormat<q5_0, 32, 22>},
      {"q5_1", kFormat<q5_1, 32, 24>},   {"q8_0", kFormat<q8_0, 32, 34>},   {"iq4_nl", kFormat<iq4_nl, 32, 18>},
      {"mxfp4", kFormat<mxfp4, 32, 17>}, {"q2_k", kFormat<q2_k, 256, 84>},  {"q3_k", kFormat<q3_k, 256, 110>},
      {"q4_k", kFormat<q4_k, 256, 144>}, {"q5_k", kFormat<q5_k, 256, 176>}, {"q6_k", kFormat<q6_k, 256, 210>},
  };
  for (const auto& [known, format] : kFormats) {
    if (known == name) return format;
  }
  return {};
}

void gguf_matmul(const Matrix& x, const GgufFormat& format, const uint8_t* blocks, Index columns,
                 const Epilogue& epilogue, float* y) {
  const Index depth = x.columns, count = depth / format.numbers, pitch = count * format.bytes;
  const Tiling tiling(x.rows, depth, columns);
  tiling.each_part([&](Index, Tiling::Part part) {
    const FlushSubnormals flush;
    thread_local Scratch<float> room;
    const auto [row, rows, first, last] = part;
    const float* a = x.data + row * x.row_stride;
    float *decoded = room.reserve(2 * kPanel * depth), *c = y + row * columns;
    if (x.rows <= kFewRows) {
      for (Index column = first; column < last; column++) {
        format.decode(blocks + column * pitch, count, decoded);
        for (Index i = 0; i < rows; i++) {
          c[i * columns + column] = dot(a + i * x.row_stride, decoded, depth);
        }
      }
    } else {
      for (Index column = first; column < last; column += kPanel) {
        const Panels panel{decoded + kPanel * depth, depth, std::min(kPanel, last - column)};
        format.decode(blocks + column * pitch, count * panel.columns, decoded);
        pack_panel({decoded, depth, panel.columns, 1, depth}, nullptr, panel, 0, 0);
        multiply(a, x.row_stride, rows, panel, 0, panel.columns, nullptr, c + column, columns);
      }
    }
    epilogue.apply(y, columns, row, rows, first, last - first);
  });
}

}  // namespace graphrt
