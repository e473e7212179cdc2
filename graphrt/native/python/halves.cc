// Casts between float32 and the floats of 16 bits, and the formats that weights can be packed in.
#include "base/halves.h"

#include "base/threads.h"
#include "kernels/copy.h"
#include "kernels/dot.h"
#include "kernels/gemm.h"
#include "python/arrays.h"
#include "python/module.h"

namespace graphrt {
namespace {

template <class Half>
void convert(const Tensor& x, const Tensor& y, Index first, Index count) {
  const char* from = x.data + first * x.itemsize;
  char* to = y.data + first * y.itemsize;
  if (x.itemsize == 2) {
    for_vectors(count, [=](Index i, Index lanes) {
      store(reinterpret_cast<float*>(to) + i, Half::widen(load_halves(from + 2 * i, lanes)), lanes);
    });
  } else {
    for_vectors(count, [=](Index i, Index lanes) {
      store_halves(to + 2 * i, Half::narrow(load(reinterpret_cast<const float*>(from) + i, lanes)), lanes);
    });
  }
}

// `like` is an array of the 16-bit dtype that `format` names. The result keeps the operand's layout.
nb::object cast_halves(Format format, nb::handle like, bool widens, nb::handle array) {
  const auto half = items(like), x = widens ? items(array) : floats(array);
  if (!half || half->itemsize != 2 || !x || (widens && !same_dtype(array, like))) return declined();
  const Order order = order_of(*x);
  const Result y = widens ? Result(x->shape, order) : Result(x->shape, order, like);
  unlocked(y.size(), [&] {
    const Held from = dense(*x, order);
    constexpr Index kStretch = 1024;
    parallel_ranges(ceil_div(y.size(), kStretch), kStretch / 4, [&](Index first, Index last) {
      const Index start = first * kStretch, count = std::min(last * kStretch, y.size()) - start;
      (format == Format::kFloat16 ? convert<Float16> : convert<BFloat16>)(from, y, start, count);
    });
  });
  return y.array;
}

}  // namespace

void define_halves(nb::module_& module) {
  nb::enum_<Format> formats(module, "Format");
  formats.value("float32", Format::kFloat32).value("float16", Format::kFloat16).value("bfloat16", Format::kBFloat16);
  formats.value("rounded", Format::kRounded);
  if (BFloatDot::kStandsIn || BFloatDot::available()) formats.value("rounded_pairs", Format::kRoundedPairs);
  module.def("rounded_format", rounded_format);
  module.def("cast_halves", cast_halves);
}

}  // namespace graphrt
