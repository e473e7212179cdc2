#include "kernels/suppression.h"

#include <atomic>
#include <bit>
#include <cmath>

#include "base/simd.h"
#include "base/threads.h"
#include "kernels/copy.h"

namespace graphrt {
namespace {

constexpr float kFarthest = 1e18f;

INLINE bool any_lane(IntVec flags) {
  uint64_t words[kLanes / 2], all = 0;
  std::memcpy(words, &flags, sizeof flags);
  UNROLL
  for (const uint64_t word : words) all |= word;
  return all != 0;
}

// A number that sorts the best score first, and equal scores by their place.
INLINE uint64_t rank_of(float score, Index place) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.f);  // -0 becomes 0.
  return uint64_t{bits >> 31 ? bits : bits ^ 0x7FFFFFFFu} << 32 | static_cast<uint64_t>(place);
}

// The candidates of one class, best first. Most are never reached, so they are sorted a stretch at a time.
class Ranking {
 public:
  Ranking(const float* scores, Index count, float floor, Index expected) : stretch_(expected) {
    thread_local Scratch<uint64_t> room;
    next_ = sorted_ = end_ = room.reserve(count + 1);
    for_vectors(count, [&](Index first, Index lanes) {
      if (!any_lane(load(scores + first, lanes) > floor)) return;
      for (Index i = first; i < first + lanes; i++) {
        *end_ = rank_of(scores[i], i);
        end_ += scores[i] > floor;
      }
    });
  }

  Index left() const { return end_ - next_; }

  int32_t take() {
    if (next_ == sorted_) {
      sorted_ += std::min(stretch_, left());
      stretch_ *= 4;
      std::nth_element(next_, sorted_, end_);
      std::sort(next_, sorted_);
    }
    return static_cast<int32_t>(*next_++);
  }

 private:
  uint64_t *next_, *sorted_, *end_;
  Index stretch_;
};

struct Box {
  float left, top, right, bottom;

  bool is_tame() const {
    return std::abs(left) < kFarthest && std::abs(top) < kFarthest && std::abs(right) < kFarthest &&
           std::abs(bottom) < kFarthest;
  }
};

Box read_box(const float* from, Index stride, BoxForm form) {
  const float a = from[0], b = from[stride], c = from[2 * stride], d = from[3 * stride];
  if (form == BoxForm::kCentered) return {a - c / 2, b - d / 2, a + c / 2, b + d / 2};
  Box box{a, b, c, d};
  if (form == BoxForm::kAnyCorners && c < a) std::swap(box.left, box.right);
  if (form == BoxForm::kAnyCorners && d < b) std::swap(box.top, box.bottom);
  return box;
}

// The boxes that stay, as a column for each side and one for the areas. `extra` is added to each length.
class Kept {
 public:
  Kept(Index most, float extra) : stride_(most), extra_(extra) {
    thread_local Scratch<float> room;
    columns_ = room.reserve(5 * most);
  }

  // Add `box`, unless it overlaps one of the others by more than `overlap`.
  bool admit(const Box& box, float overlap) {
    // The product is rounded before it is summed, as in the op's body, and never fused into a multiply-add.
    const volatile float area = (box.right - box.left + extra_) * (box.bottom - box.top + extra_);
    for (Index i = 0; i < count_; i += kLanes) {
      if (any_lane(keep(overlaps(box, area, i), count_ - i, -kInfinity) > overlap)) return false;
    }
    const float row[] = {box.left, box.top, box.right, box.bottom, area};
    for (Index column = 0; column < 5; column++) columns_[column * stride_ + count_] = row[column];
    count_++;
    return true;
  }

 private:
  INLINE Vec overlaps(const Box& box, float area, Index first) const {
    const auto column = [&](Index index) { return load(columns_ + index * stride_ + first, count_ - first); };
    const Vec width = at_most(column(2), splat(box.right)) - at_least(column(0), splat(box.left));
    const Vec height = at_most(column(3), splat(box.bottom)) - at_least(column(1), splat(box.top));
    const Vec shared = ((width < 0) | (height < 0)) ? Vec{} : (width + extra_) * (height + extra_);
    return shared > 0 ? shared / (column(4) + area - shared) : Vec{};
  }

  float* columns_;
  Index stride_, count_ = 0;
  float extra_;
};

// One class of one image. It gives false for a candidate that is not tame.
bool suppress_class(const Matrix& boxes, const float* scores, const Suppression& rule, std::vector<int32_t>& places) {
  const Index most = std::min({rule.most, rule.candidates, boxes.rows});
  Ranking ranking(scores, boxes.rows, rule.floor, 2 * most + 16);
  const Index count = std::min(ranking.left(), rule.candidates);
  Kept kept(most + 1, rule.form == BoxForm::kInclusive);
  double overlap = rule.overlap;
  for (Index seen = 0; seen < count && std::ssize(places) < most; seen++) {
    const int32_t place = ranking.take();
    const Box box = read_box(boxes.data + place * boxes.row_stride, boxes.column_stride, rule.form);
    if (!box.is_tame()) return false;
    if (!kept.admit(box, static_cast<float>(overlap))) continue;
    places.push_back(place);
    if (rule.eta < 1 && overlap > 0.5) overlap *= rule.eta;
  }
  return true;
}

}  // namespace

std::optional<std::vector<Survivor>> suppress(const Tensor& boxes, const Tensor& scores, const Suppression& rule) {
  const Held rows = with_unit_stride(scores, row_major(3));
  const Index classes = scores.shape[1], count = scores.shape[0] * classes;
  std::vector<std::vector<int32_t>> places(count);
  std::atomic<bool> tame = true;
  parallel_ranges(count, 2.0 * scores.shape[2], [&](Index first, Index last) {
    for (Index i = first; i < last; i++) {
      if (!suppress_class(matrix_of(boxes, i), rows.floats() + rows.offset(i, 2), rule, places[i])) tame = false;
    }
  });
  if (!tame) return {};
  std::vector<Survivor> survivors;
  for (Index i = 0; i < count; i++) {
    const auto image = static_cast<int32_t>(i / classes), label = static_cast<int32_t>(i % classes);
    for (const int32_t place : places[i]) survivors.push_back({image, label, place});
  }
  return survivors;
}

}  // namespace graphrt
