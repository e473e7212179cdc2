// Non-maximum suppression: in each class, the best boxes that overlap no better one too much.
#pragma once

#include <vector>

#include "base/tensor.h"

namespace graphrt {

// What a box's four numbers are. With kInclusive, the second corner is a pixel that belongs to the box.
enum class BoxForm { kAnyCorners, kCentered, kLowHigh, kInclusive };

struct Suppression {
  BoxForm form;
  float floor;       // A candidate scores more than this.
  double overlap;    // The largest intersection over union that is let pass.
  double eta;        // Above 0.5, each box that is kept scales `overlap` by this.
  Index candidates;  // Only so many of a class's best are looked at.
  Index most;        // And only so many are kept.
};

struct Survivor {
  int32_t image, label, box;
};

// `boxes` is [batch, classes, n, 4], and `scores` is [batch, classes, n]. The result is ordered by image, class, score
// and place. There is none if a candidate has a NaN, or is so large that its area might overflow.
std::optional<std::vector<Survivor>> suppress(const Tensor& boxes, const Tensor& scores, const Suppression& rule);

}  // namespace graphrt
