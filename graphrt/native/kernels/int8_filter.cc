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
void pack_rows(const char* __restrict row, Index along, Index columns, uint8_t flip, int8_t* __restrict to,
               uint32_t* __restrict totals) {
  for (Index column = 0; column < columns; column++) {
    UNROLL
    for (int term = 0; term < kTerms; term++) {
      totals[column] += to[column * kTerms + term] = static_cast<int8_t>(row[term * along + column] ^ flip);
    }
  }
}

// The weights of `columns` outputs, taps first, as the terms of a panel's columns. Their sums go to `sums`.
void pack_panel(const Tensor& w, const char* from, Index columns, uint8_t flip, int terms, Index width, int8_t* to,
                int32_t* sums) {
  const Tensor taps{w.data, Dims(w.shape.begin() + 3, w.shape.end()), Dims(w.strides.begin() + 3, w.strides.end())};
  const Index inputs = w.shape[2], across = w.strides[1], along = w.strides[2];
  uint32_t totals[kPanel] = {};
  for (Index tap = 0, k = 0; tap < taps.size(); tap++) {
    const char* row = from + taps.offset(tap, 3);
    Index i = 0;
    for (; across == 1 && k % terms == 0 && i + terms <= inputs; i += terms, k += terms, row += terms * along) {
      (terms == 2 ? pack_rows<2> : pack_rows<4>)(row, along, columns, flip, to + k * width, totals);
    }
    for (; i < inputs; i++, k++, row += along) {
      const Index within = k & (terms - 1);
      int8_t* term = to + (k - within) * width + within;
      for (Index column = 0; column < columns; column++) {
        totals[column] += term[column * terms] = static_cast<int8_t>(row[column * across] ^ flip);
      }
    }
  }
  std::copy_n(totals, columns, sums);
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
  const int terms = form == Form::kPairs ? PairDot::kTerms : QuadDot::kTerms;
  const Index panels = ceil_div(outputs, kPanel);
  groupings.assign(groups * panels, {});
  parallel_for(groups * panels, 5.0 * w.size(), [&](Index task) {
    const Index group = task / panels, first = task % panels * kPanel, width = std::min(kPanel, padded_outputs - first);
    int8_t* to = const_cast<int8_t*>(panel(group, first));
    std::fill_n(to, width * padded_depth, 0);
    const char* from = w.data + group * w.strides[0] + first * w.strides[1];
    pack_panel(w, from, std::min(kPanel, outputs - first), flip, terms, width, to,
               &sums[group * padded_outputs + first]);
    if (form == Form::kShorts) groupings[task] = Grouping(to, width, padded_depth / 4);
  });
}

}  // namespace graphrt
