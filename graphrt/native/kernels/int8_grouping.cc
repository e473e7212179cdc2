#include "kernels/int8_grouping.h"

#include <utility>

#include "kernels/dot.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

constexpr Index kMostTries = 48;  // For a partner.

using Halves = int16_t __attribute__((vector_size(kLanes * 4)));

// For each of ShortDot's sums, in the same 16 bits: what its positive weights come to, and what its negative ones do.
struct Load {
  Load(const int8_t* row, Index width) {
    UNROLL
    for (Index v = 0; v < kTileVectors; v++) {
      if (v * kLanes == width) break;
      UNROLL
      for (int shift = 8; shift >= 0; shift -= 8) {
        const Halves weights = reinterpret_cast<Halves>(QuadDot::load(row + 4 * v * kLanes)) << shift >> 8;
        const Halves positive = weights > 0 ? weights : 0;
        sums[2 * v] += reinterpret_cast<IntVec>(positive),
            sums[2 * v + 1] += reinterpret_cast<IntVec>(positive - weights);
      }
    }
  }

  Load operator+(Load other) const {
    UNROLL
    for (int i = 0; i < 2 * kTileVectors; i++) other.sums[i] += sums[i];
    return other;
  }

  // Bit 12 of a half is set where the sum is beyond the room.
  bool fits() const {
    IntVec over{};
    UNROLL
    for (const IntVec& sum : sums) over |= sum + (0xFFF - ShortDot::kRoom) * 0x10001;
    return !any_lane(over & 0x10001000);
  }

  IntVec sums[2 * kTileVectors] = {};
};

struct Group {
  Load load;
  std::array<uint16_t, 4> words;
};

void spill(int8_t* row, Index width, Index word, std::vector<Grouping::Spill>& spills) {
  for (Index at = 0; at < 4 * width; at += 2) {
    if (std::abs(row[at] + row[at + 1]) <= ShortDot::kRoom) continue;
    spills.push_back({static_cast<int32_t>(4 * word + at % 4), static_cast<int8_t>(at / 4), std::exchange(row[at], 0)});
  }
}

// Merge each group of `size` words with the next that it fits with, so that the input is read nearly in order. Those
// that find none stay in `groups`.
std::vector<Group> pair_up(std::vector<Group>& groups, int size) {
  std::vector<Group> merged;
  std::vector<bool> is_taken(groups.size());
  merged.reserve(groups.size() / 2);
  Index left = 0;
  for (Index i = 0; i < std::ssize(groups); i++) {
    const Index end = std::min(i + kMostTries, std::ssize(groups));
    for (Index j = i + 1; j < end && !is_taken[i]; j++) {
      if (is_taken[j] || !(groups[i].load + groups[j].load).fits()) continue;
      merged.push_back({groups[i].load + groups[j].load, groups[i].words});
      std::copy_n(groups[j].words.begin(), size, merged.back().words.begin() + size);
      is_taken[i] = is_taken[j] = true;
    }
    if (!is_taken[i]) groups[left++] = groups[i];
  }
  groups.erase(groups.begin() + left, groups.end());
  return merged;
}

}  // namespace

Grouping::Grouping(int8_t* panel, Index width, Index rows) {
  const Index bytes = 4 * width;
  std::vector<Group> singles;
  singles.reserve(rows), words.reserve(rows);
  for (Index word = 0; word < rows; word++) {
    int8_t* row = panel + word * bytes;
    singles.push_back({Load(row, width), {static_cast<uint16_t>(word)}});
    if (!singles.back().load.fits()) spill(row, width, word, spills), singles.back().load = Load(row, width);
  }
  std::vector<Group> pairs = pair_up(singles, 1);
  const auto append = [&](const std::vector<Group>& groups, int size) {
    for (const Group& group : groups) words.insert(words.end(), group.words.begin(), group.words.begin() + size);
    return std::ssize(groups);
  };
  fours = append(pair_up(pairs, 2), 4), twos = append(pairs, 2), ones = append(singles, 1);
  const std::vector<int8_t> given(panel, panel + rows * bytes);
  for (Index row = 0; row < rows; row++) std::copy_n(&given[words[row] * bytes], bytes, panel + row * bytes);
}

}  // namespace graphrt
