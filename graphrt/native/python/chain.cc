#include "python/chain.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "kernels/copy.h"
#include "kernels/formula.h"
#include "kernels/gemm.h"
#include "python/module.h"

namespace graphrt {
namespace {

// How many elements of its own a tensor has, which a broadcast does not add to.
Index stored_size(const Tensor& x) {
  Index size = 1;
  for (int axis = 0; axis < x.rank(); axis++) size *= x.strides[axis] ? x.shape[axis] : 1;
  return size;
}

// Each term is a step's name, a number, and the places of its operands.
std::optional<int> formula_from(const std::vector<std::tuple<std::string, float, int, int>>& descriptions) {
  if (descriptions.empty() || descriptions.size() > kMostTerms) return {};
  std::vector<Term> terms;
  for (const auto& [name, number, x, y] : descriptions) {
    const auto step = find_step(name, number, 0);
    const int count = static_cast<int>(terms.size());
    require(step && step->operand_type == Type::kFloat32, "There is no such step.");
    require(0 <= x && x <= count && -1 <= y && y <= count, "A term reads what is not there yet.");
    terms.push_back({*step, x, y});
  }
  return add_formula(std::move(terms));
}

}  // namespace

Chain::Chain(const std::vector<Description>& descriptions, int least_rank, int input, int output)
    : least_rank_(least_rank), input_(Type{input}), output_(Type{output}) {
  require(0 <= input && input <= 2 && (descriptions.empty() ? output == 0 || output == 3 : 0 <= output && output <= 2),
          "There is no such type.");
  require(descriptions.size() <= kMostSteps, "The chain is too long.");
  for (const auto& [name, alpha, beta, axis, constant] : descriptions) {
    const auto step = name == "formula" ? find_formula(alpha) : find_step(name, alpha, beta);
    require(step && axis >= -1 && axis <= kMaxRank, "There is no such step.");
    steps_.push_back(*step), axes_.push_back(axis), constants_.push_back(constant);
  }
}

void Chain::allow_rounding(nb::handle like) {
  require(bfloat16s(like).has_value(), "A result can be rounded only to bfloat16.");
  require(rounds(rounded_format()), "This processor has no unit for bfloat16.");
  rounded_like_ = nb::borrow(like);
}

bool Chain::has_operands() const {
  return std::any_of(steps_.begin(), steps_.end(), [](const Step& step) { return step.has_operand; });
}

std::optional<Epilogue> Chain::in_passing(int rank) const {
  if (has_operands() || output_ != Type::kFloat32 || rank < least_rank_) return {};
  return Epilogue{steps_, {}};
}

bool Chain::find_operands(Dims shape, const nb::args& given, Operands& found, bool rounds) const {
  static const Step rounded_add = *find_step("add_bfloat16", 0, 0);
  if (shape.rank() < least_rank_) return false;
  size_t used = 0;
  for (size_t i = 0; i < steps_.size(); found.shapes[i++] = shape) {
    found.steps[i] = steps_[i];
    if (!steps_[i].has_operand) continue;
    if (constants_[i].is_none() && used == given.size()) return false;
    const nb::handle array = constants_[i].is_none() ? nb::handle(given[used++]) : nb::handle(constants_[i]);
    if (rounds && steps_[i].name == "add" && bfloat16s(array)) found.steps[i] = rounded_add;
    auto operand = typed(array, found.steps[i].operand_type);
    if (!operand || (axes_[i] >= 0 && axes_[i] + operand->rank() > shape.rank())) return false;
    while (axes_[i] >= 0 && axes_[i] + operand->rank() < shape.rank()) operand->shape.push(1), operand->strides.push(0);
    const auto both = broadcast(shape, operand->shape);
    if (!both) return false;
    found.tensors[i] = *operand;
    shape = *both;
  }
  return used == given.size();
}

bool Chain::gives_rounded(const Operands& found, const Dims& shape, const Order& order) const {
  const Index axis = order.from_end(1);
  if (!may_round() || output_ != Type::kFloat32 || shape[axis] < 2) return false;
  const bool varies = !steps_.empty() && steps_[0].has_operand && broadcast_to(found.tensors[0], shape)->strides[axis];
  return Epilogue::is_all_finish({found.steps, steps_.size()}, varies);
}

// The end of the steps from `first` on whose results have `shape`.
size_t Chain::steps_within(const Dims& shape, const Operands& found, size_t first) const {
  while (first < steps_.size() && found.shapes[first] == shape) first++;
  return first;
}

// Steps before a broadcast run on the smaller shape. A result has the layout of its largest operand.
nb::object Chain::run_from(size_t first, const Tensor& x, Type type, const Operands& found) const {
  const Dims& shape = first < steps_.size() ? found.shapes[first] : x.shape;
  const size_t last = steps_within(shape, found, first);
  const Tensor* largest = &x;
  for (size_t i = first; i < last; i++) {
    if (steps_[i].has_operand && stored_size(found.tensors[i]) > stored_size(*largest)) largest = &found.tensors[i];
  }
  const Order order = order_of(*broadcast_to(*largest, shape));
  const Result y(shape, order, last == steps_.size() ? output_ : Type::kFloat32);
  unlocked(y.size(), [&] { run_chain(x, type, {found.steps + first, last - first}, found.tensors + first, y, order); });
  return last == steps_.size() ? y.array : run_from(last, y, Type::kFloat32, found);
}

nb::object Chain::run(nb::handle array, const nb::args& operands) const {
  const auto x = output_ == Type::kInt32 ? std::nullopt : typed(array, input_);
  Operands found;
  if (!x || !find_operands(x->shape, operands, found)) return declined();
  return steps_.empty() && input_ == output_ ? nb::borrow(array) : run_from(0, *x, input_, found);
}

Plane Chain::as_plane(const Tensor& operand, const Dims& shape, const Order& order, Buffer& room) {
  const Tensor spread = *broadcast_to(operand, shape);
  const Index columns = shape[order.from_end(1)];
  if (const auto matrix = reshaped(sorted(spread, order), {shape.product() / columns, columns})) {
    const Index row_stride = matrix->strides[0], column_stride = columns == 1 ? row_stride == 1 : matrix->strides[1];
    if (column_stride == 0 || column_stride == 1) return {matrix->data, row_stride, column_stride};
  }
  Held copied = dense(spread, order);
  room = std::move(copied.buffer);
  return {copied.data, columns, 1};
}

void define_chain(nb::module_& module) {
  module.def("has_step", [](const std::string& name) { return find_step(name, 0, 0).has_value(); });
  module.def("add_formula", formula_from);
  nb::class_<Chain>(module, "Chain")
      .def(nb::init<const std::vector<Chain::Description>&, int, int, int>())
      .def("allow_rounding", &Chain::allow_rounding)
      .def("has_operands", &Chain::has_operands)
      .def("run", &Chain::run);
}

}  // namespace graphrt
