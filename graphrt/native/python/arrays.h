// NumPy arrays as Tensors. A model file is untrusted, so every entry checks all that its kernel relies on. Whatever
// does not fit is declined, with NotImplemented, and the op's own body then computes it or words the error.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "base/tensor.h"

namespace graphrt {

namespace nb = nanobind;

// No dim or attribute is larger, so that the product of two cannot overflow.
constexpr Index kLargest = (Index{1} << 31) - 1;

// An aligned array of at most kMaxRank dims that is not empty: of float32, of bfloat16, of int32, of int64, of a Type,
// or of any numbers that take 1, 2, 4 or 8 bytes.
std::optional<Tensor> floats(nb::handle array);
std::optional<Tensor> bfloat16s(nb::handle array);
std::optional<Tensor> int32s(nb::handle array);
std::optional<Tensor> int64s(nb::handle array);
std::optional<Tensor> typed(nb::handle array, Type type);
std::optional<Tensor> items(nb::handle array);
bool same_dtype(nb::handle a, nb::handle b);

// A dense vector of `size` floats; or null for None. It gives nothing for anything else.
std::optional<const float*> optional_vector(nb::handle array, Index size);

// A new array: of a Type, or of the dtype of `like`.
struct Result : Tensor {
  Result(const Dims& shape, const Order& order, Type type = Type::kFloat32);
  Result(const Dims& shape, const Order& order, nb::handle like);

  nb::object array;
};

// An array that shares the memory of `base`, and can be written to only if that can.
nb::object view_of(nb::handle base, const Tensor& view);

inline nb::object declined() { return nb::not_implemented(); }

// For constructors. It raises ValueError.
inline void require(bool holds, const char* what) {
  if (!holds) throw nb::value_error(what);
}

// `axis` counted from the start, if it is within the rank.
inline std::optional<Index> axis_within(Index axis, int rank) {
  if (axis < -rank || axis >= rank) return {};
  return axis < 0 ? axis + rank : axis;
}

// The two ways back into Python. At exit, Python ends a daemon thread by unwinding its stack, which would abort the
// process on meeting C++. Such a thread sleeps in these instead.
void take_lock(PyThreadState* state);
nb::object call_python(nb::handle function, nb::handle first, const nb::args& others);

// Let other Python threads run meanwhile, unless `work` is so little that taking the lock back would cost more.
template <class Kernel>
void unlocked(double work, Kernel kernel) {
  if (work < 16384) return kernel();
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(), take_lock);
  kernel();
}

void import_numpy();

// From here on, NumPy takes the memory for new arrays from the pool, in the current Python context.
void use_pool();

}  // namespace graphrt
