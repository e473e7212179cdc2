// Packing 8-bit weights for the dot product that suits the processor, and them.
#include <utility>

#include "base/threads.h"
#include "kernels/dot.h"
#include "kernels/int8.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

// Take from a column of quads each weight that OctetDot has no room for.
void spill_column(int8_t* panel, Index column, Index width, Index depth, std::vector<Int8Filter::Spill>& spills) {
  for (Index octet = 0; octet < depth; octet += 8) {
    for (Index half : {0, 2}) {
      int positive = 0, negative = 0;
      for (Index term : {octet + half, octet + half + 1, octet + half + 4, octet + half + 5}) {
        int8_t& weight = panel[(term & ~3) * width + column * 4 + (term & 3)];
        const int up = std::max<int>(weight, 0), down = up - weight;
        if (std::max(positive + up, negative + down) <= OctetDot::kRoom) {
          positive += up, negative += down;
        } else {
          spills.push_back({static_cast<int32_t>(term), static_cast<int8_t>(column), std::exchange(weight, 0)});
        }
      }
    }
  }
}

// One output's weights, taps first, as the terms of its column.
int32_t pack_column(const Tensor& w, Index group, Index output, uint8_t flip, int terms, Index width, int8_t* to) {
  const Tensor taps{w.data, Dims(w.shape.begin() + 3, w.shape.end()), Dims(w.strides.begin() + 3, w.strides.end())};
  const Index inputs = w.shape[2], stride = w.strides[2];
  uint32_t sum = 0;
  for (Index tap = 0, k = 0; tap < taps.size(); tap++) {
    const char* from = w.data + group * w.strides[0] + output * w.strides[1] + taps.offset(tap, 3);
    for (Index i = 0; i < inputs; i++, k++) {
      const Index within = k & (terms - 1);
      sum += to[(k - within) * width + within] = static_cast<int8_t>(from[i * stride] ^ flip);
    }
  }
  return sum;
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
    for (Index column = 0; column < std::min(kPanel, outputs - first); column++) {
      sums[group * padded_outputs + first + column] =
          pack_column(w, group, first + column, flip, terms, width, to + column * terms);
      if (form == Form::kOctets) spill_column(to, column, width, padded_depth, spills[task]);
    }
  });
}

}  // namespace graphrt
