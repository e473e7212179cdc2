// Without VNNI, products of bytes are summed in 16 bits, and widening those sums costs as much as a product. So a
// panel's rows of words are put in groups of four or of two, whose weights are too small together for a sum to
// overflow.
#pragma once

#include <vector>

#include "base/index.h"

namespace graphrt {

struct Grouping {
  static constexpr Index kMostWords = 65536;

  // A weight that does not fit even beside its neighbour. It is 0 in the panel, and is multiplied by itself.
  struct Spill {
    int32_t term;
    int8_t column, weight;
  };

  Grouping() = default;
  // This puts the panel's rows, of `width` words each, in the new order.
  Grouping(int8_t* panel, Index width, Index rows);

  std::vector<uint16_t> words;  // Which word of the input each row is for: the fours, the twos, and the single ones.
  Index fours = 0, twos = 0, ones = 0;
  std::vector<Spill> spills;
};

}  // namespace graphrt
