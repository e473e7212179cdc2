// A chain of elementwise steps as Python describes it, and its operands in one run.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "base/memory.h"
#include "kernels/elementwise.h"
#include "python/arrays.h"

namespace graphrt {

class Chain {
 public:
  // A step's name, alpha and beta; then for its operand the axis at which that starts (-1 aligns the ends), and the
  // array. In place of None, each run gives an array.
  using Description = std::tuple<std::string, float, float, Index, nb::object>;

  // A value of a rank below `least_rank` is declined: a constant that was merged into a step would have raised it.
  // `input` and `output` are Types. Between them, codes are carried as floats.
  Chain(const std::vector<Description>& descriptions, int least_rank, int input, int output);

  nb::object run(nb::handle x, const nb::args& operands) const;

  // From now on, a kernel that rounds may give its result in the dtype of `like`, which is bfloat16.
  void allow_rounding(nb::handle like);
  bool may_round() const { return rounded_like_.is_valid(); }

  // The steps for a value of `rank` dims that never leaves the cache, if they need no operand and give floats.
  std::optional<Epilogue> in_passing(int rank) const;
  bool has_operands() const;
  Type input() const { return input_; }
  Type output() const { return output_; }

  // What a kernel can do besides float32.
  struct Abilities {
    bool rounds = false;    // It adds residuals of bfloat16, and writes that where a Finish takes all the steps.
    bool any_type = false;  // It writes codes or sums.
  };

  // The result of a product of `shape` and the chain. `compute(epilogue, y)` fills the product's dense result, in
  // `order`, and applies those first steps that do not enlarge it.
  template <class Compute>
  nb::object after(const Dims& shape, const Order& order, const nb::args& operands, double work, Compute compute,
                   bool rounds = false) const {
    return after_any(shape, order, operands, work, {.rounds = rounds},
                     [&](const Epilogue& epilogue, Type, char* y) { compute(epilogue, reinterpret_cast<float*>(y)); });
  }

  // The same with `compute(epilogue, type, y)`.
  template <class Compute>
  nb::object after_any(const Dims& shape, const Order& order, const nb::args& operands, double work, Abilities can,
                       Compute compute) const {
    Operands found;
    if (!find_operands(shape, operands, found, can.rounds)) return declined();
    const size_t count = steps_within(shape, found, 0);
    const bool is_all = count == steps_.size() && (can.any_type || output_ == Type::kFloat32);
    const Type type = is_all ? output_ : Type::kFloat32;
    const bool rounds = is_all && can.rounds && gives_rounded(found, shape, order);
    const Result y = rounds ? Result(shape, order, nb::handle(rounded_like_)) : Result(shape, order, type);
    unlocked(work, [&] {
      Buffer copies[kMostSteps];
      Epilogue epilogue{{found.steps, count}, {}};
      if (rounds)
        epilogue.rounded = reinterpret_cast<uint16_t*>(y.data), epilogue.rounded_stride = shape[order.from_end(1)];
      for (size_t i = 0; i < count; i++) {
        if (steps_[i].has_operand) epilogue.operands[i] = as_plane(found.tensors[i], shape, order, copies[i]);
      }
      compute(epilogue, type, y.data);
    });
    return is_all ? y.array : run_from(count, y, type, found);
  }

 private:
  struct Operands {
    Step steps[kMostSteps];  // As they suit the dtypes.
    Tensor tensors[kMostSteps];
    Dims shapes[kMostSteps];  // Of each step's result.
  };

  bool find_operands(Dims shape, const nb::args& given, Operands& found, bool rounds = false) const;
  bool gives_rounded(const Operands& found, const Dims& shape, const Order& order) const;
  size_t steps_within(const Dims& shape, const Operands& found, size_t first) const;
  nb::object run_from(size_t first, const Tensor& x, Type type, const Operands& found) const;
  static Plane as_plane(const Tensor& operand, const Dims& shape, const Order& order, Buffer& room);

  std::vector<Step> steps_;
  std::vector<Index> axes_;
  std::vector<nb::object> constants_;
  int least_rank_;
  Type input_, output_;
  nb::object rounded_like_;
};

}  // namespace graphrt
