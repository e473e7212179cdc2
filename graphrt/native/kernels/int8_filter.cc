// Packing 8-bit weights for the dot product that suits the processor, and them.
#include "base/threads.h"
#include "kernels/dot.h"
#include "kernels/int8.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

// A layer that would leave most of a tile empty stays on the vector units.
Int8Filter::Form form_for(Unit unit, Index depth, Index outputs) {
  using Form = Int8Filter::Form;
  if (unit == Unit::kTiles && depth >= 2 * kLanes && outputs >= kLanes / 2) return Form::kTiles;
  return has_quad_dot()                                           ? Form::kQuads
         : ShortDot::kExists && depth <= 4 * Grouping::kMostWords ? Form::kShorts
                                                                  : Form::kPairs;
}

// `kTerms` dense rows of a matrix, interleaved. The compiler makes vectors of this.
template <int kTerms>
void pack_rows(const char* __restrict row, Index along, Index columns, uint8_t flip, int8_t* __restrict to) {
  for (Index column = 0; column < columns; column++) {
    UNROLL
    for (int term = 0; term < kTerms; term++) to[column * kTerms + term] = row[term * along + column] ^ flip;
  }
}

// The same for a matrix whose columns are dense, or that has neither.
template <int kTerms>
void pack_columns(const char* row, Index along, Index across, Index columns, uint8_t flip, int8_t* to) {
  for (Index column = 0; column < columns; column++, row += across, to += kTerms) {
    uint32_t word = 0;
    if (along == 1) {
      std::memcpy(&word, row, kTerms);
    } else {
      UNROLL
      for (int term = 0; term < kTerms; term++) word |= uint32_t{static_cast<uint8_t>(row[term * along])} << 8 * term;
    }
    word ^= flip * 0x01010101u;
    std::memcpy(to, &word, kTerms);
  }
}

// The weights of `columns` outputs, taps first, as the terms of a panel's columns.
template <int kTerms>
void pack_codes(const Tensor& w, const char* from, Index columns, uint8_t flip, Index width, int8_t* to) {
  const Tensor taps{w.data, Dims(w.shape.begin() + 3, w.shape.end()), Dims(w.strides.begin() + 3, w.strides.end())};
  const Index inputs = w.shape[2], across = w.strides[1], along = w.strides[2];
  for (Index tap = 0, k = 0; tap < taps.size(); tap++) {
    const char* row = from + taps.offset(tap, 3);
    Index i = 0;
    for (; k % kTerms == 0 && i + kTerms <= inputs; i += kTerms, k += kTerms, row += kTerms * along) {
      across == 1 ? pack_rows<kTerms>(row, along, columns, flip, to + k * width)
                  : pack_columns<kTerms>(row, along, across, columns, flip, to + k * width);
    }
    for (; i < inputs; i++, k++, row += along) {
      int8_t* term = to + (k - k % kTerms) * width + k % kTerms;
      for (Index column = 0; column < columns; column++) term[column * kTerms] = row[column * across] ^ flip;
    }
  }
}

// Each column's sum. It may wrap.
template <class Dot>
void sum_columns(const int8_t* panel, Index width, Index depth, int32_t* sums) {
  for (Index column = 0; column < width; column += kLanes) {
    BitsVec total{};
    for (Index k = 0; k < depth; k += Dot::kTerms) {
      const IntVec words = Dot::load(panel + k * width + column * Dot::kTerms);
      constexpr int kBits = 32 / Dot::kTerms;
      UNROLL
      for (int shift = 0; shift < 32; shift += kBits)
        total += reinterpret_cast<BitsVec>(words << shift >> (32 - kBits));
    }
    std::memcpy(sums + column, &total, sizeof total);
  }
}

}  // namespace

Int8Filter::Int8Filter(const Tensor& w, Type type, const int32_t* given_zeros, const int32_t* given_bias, Unit unit)
    : groups(w.shape[0]),
      outputs(w.shape[1]),
      inputs(w.shape[2]),
      depth(w.size() / groups / outputs),
      form(form_for(unit, depth, outputs)),
      padded_outputs(round_up(outputs, kLanes)),
      padded_depth(round_up(depth, form == Form::kTiles ? 4 * kLanes : 4)),
      codes(groups * padded_outputs * padded_depth, 1),
      sums(groups * padded_outputs),
      zeros(sums.size()),
      bias(sums.size()) {
  constexpr Index kWeightsForASpill = 256;  // With more spills than that, pairs are faster.
  const uint8_t flip = type == Type::kUint8 ? 128 : 0;
  pack(w, flip);
  Index spilled = 0;
  for (const Grouping& panel : groupings) spilled += panel.spills.size();
  if (spilled * kWeightsForASpill > w.size()) form = Form::kPairs, pack(w, flip);
  for (Index i = 0; i < groups * outputs; i++) {
    const Index at = i / outputs * padded_outputs + i % outputs;
    zeros[at] = (given_zeros ? given_zeros[i] : 0u) - static_cast<uint32_t>(flip);
    bias[at] = given_bias ? given_bias[i] : 0;
  }
  if (std::all_of(zeros.begin(), zeros.end(), [](int32_t zero) { return zero == 0; })) zeros.clear();
}

void Int8Filter::pack(const Tensor& w, uint8_t flip) {
  const bool in_pairs = form == Form::kPairs;
  const Index panels = ceil_div(outputs, kPanel);
  groupings.assign(groups * panels, {});
  parallel_for(groups * panels, 5.0 * w.size(), [&](Index task) {
    const Index group = task / panels, first = task % panels * kPanel, width = std::min(kPanel, padded_outputs - first);
    int8_t* to = const_cast<int8_t*>(panel(group, first));
    std::fill_n(to, width * padded_depth, 0);
    const char* from = w.data + group * w.strides[0] + first * w.strides[1];
    (in_pairs ? pack_codes<2> : pack_codes<4>)(w, from, std::min(kPanel, outputs - first), flip, width, to);
    (in_pairs ? sum_columns<PairDot> : sum_columns<QuadDot>)(to, width, padded_depth,
                                                             &sums[group * padded_outputs + first]);
    if (form == Form::kShorts) groupings[task] = Grouping(to, width, padded_depth / 4);
  });
}

}  // namespace graphrt
