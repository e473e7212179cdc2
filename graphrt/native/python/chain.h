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

  // The result of a product of `shape` and the chain. `compute(epilogue, y)` fills the product's dense result, in
  // `order`, and applies those first steps that do not enlarge it.
  template <class Compute>
  nb::object after(const Dims& shape, const Order& order, const nb::args& operands, double work,
                   Compute compute) const {
    return after_any(shape, order, operands, work, false,
                     [&](const Epilogue& epilogue, Type, char* y) { compute(epilogue, reinterpret_cast<float*>(y)); });
  }

  // The same with `compute(epilogue, type, y)`, which may be able to write `any_type` of result.
  template <class Compute>
  nb::object after_any(const Dims& shape, const Order& order, const nb::args& operands, double work, bool any_type,
                       Compute compute) const {
    Operands found;
    if (!find_operands(shape, operands, found)) return declined();
    const size_t count = steps_within(shape, found, 0);
    const bool is_all = count == steps_.size() && (any_type || output_ == Type::kFloat32);
    const Type type = is_all ? output_ : Type::kFloat32;
    const Result y(shape, order, type);
    unlocked(work, [&] {
      Buffer copies[kMostSteps];
      Epilogue epilogue{{steps_.data(), count}, {}};
      for (size_t i = 0; i < count; i++) {
        if (steps_[i].has_operand) epilogue.operands[i] = as_plane(found.tensors[i], shape, order, copies[i]);
      }
      compute(epilogue, type, y.data);
    });
    return is_all ? y.array : run_from(count, y, type, found);
  }

 private:
  struct Operands {
    Tensor tensors[kMostSteps];
    Dims shapes[kMostSteps];  // Of each step's result.
  };

  bool find_operands(Dims shape, const nb::args& given, Operands& found) const;
  size_t steps_within(const Dims& shape, const Operands& found, size_t first) const;
  nb::object run_from(size_t first, const Tensor& x, Type type, const Operands& found) const;
  static Plane as_plane(const Tensor& operand, const Dims& shape, const Order& order, Buffer& room);

  std::vector<Step> steps_;
  std::vector<Index> axes_;
  std::vector<nb::object> constants_;
  int least_rank_;
  Type input_, output_;
};

}  // namespace graphrt
