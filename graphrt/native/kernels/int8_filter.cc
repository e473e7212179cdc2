// Packing 8-bit weights for the dot product that suits the processor, and them.
#include <utility>

#include "base/threads.h"
#include "kernels/dot.h"
#include "kernels/int8.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

using Spills = std::vector<Int8Filter::Spill>;

// Of the four weights of a column that OctetDot sums together, take each that it has no room for.
void spill_four(int8_t* panel, Index width, Index column, Index first, Spills& spills) {
  int positive = 0, negative = 0;
  for (Index term : {first, first + 1, first + 4, first + 5}) {
    int8_t& weight = panel[(term & ~3) * width + column * 4 + (term & 3)];
    const int up = std::max<int>(weight, 0), down = up - weight;
    if (std::max(positive + up, negative + down) <= OctetDot::kRoom) {
      positive += up, negative += down;
    } else {
      spills.push_back({static_cast<int32_t>(term), static_cast<int8_t>(column), std::exchange(weight, 0)});
    }
  }
}

// The greater of the positive weights' sum and the negative ones' is half of the two sums here.
void spill_panel(int8_t* panel, Index width, Index depth, Spills& spills) {
  for (Index octet = 0; octet < depth; octet += 8) {
    const int8_t *low = panel + octet * width, *high = low + 4 * width;
    for (Index at = 0; at < 4 * width; at += 2) {
      const int a = low[at], b = low[at + 1], c = high[at], d = high[at + 1];
      const int twice = std::abs(a) + std::abs(b) + std::abs(c) + std::abs(d) + std::abs(a + b + c + d);
      if (twice > 2 * OctetDot::kRoom) spill_four(panel, width, at / 4, octet + at % 4, spills);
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
    for (Index i = 0; i < inputs; i++, k++, row += along) {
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

Int8Filter::Int8Filter(const Tensor& w, Type type, const int32_t* given_zeros, const int32_t* given_bias)
    : groups(w.shape[0]),
      outputs(w.shape[1]),
      inputs(w.shape[2]),
      depth(w.size() / groups / outputs),
      padded_outputs(round_up(outputs, kLanes)),
      padded_depth(round_up(depth, 8)),
      form(has_quad_dot()      ? Form::kQuads
           : OctetDot::kExists ? Form::kOctets
                               : Form::kPairs),
      codes(groups * padded_outputs * padded_depth, 1),
      sums(groups * padded_outputs),
      zeros(sums.size()),
      bias(sums.size()) {
  constexpr Index kWeightsForASpill = 256;  // With more spills than that, pairs are faster.
  const uint8_t flip = type == Type::kUint8 ? 128 : 0;
  pack(w, flip);
  Index spilled = 0;
  for (const auto& ones : spills) spilled += ones.size();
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
  spills = decltype(spills)(groups * panels);
  parallel_for(groups * panels, 5.0 * w.size(), [&](Index task) {
    const Index group = task / panels, first = task % panels * kPanel, width = std::min(kPanel, padded_outputs - first);
    int8_t* to = const_cast<int8_t*>(panel(group, first));
    std::fill_n(to, width * padded_depth, 0);
    const char* from = w.data + group * w.strides[0] + first * w.strides[1];
    pack_panel(w, from, std::min(kPanel, outputs - first), flip, terms, width, to,
               &sums[group * padded_outputs + first]);
    if (form == Form::kOctets) spill_panel(to, width, padded_depth, spills[task]);
  });
}

}  // namespace graphrt
