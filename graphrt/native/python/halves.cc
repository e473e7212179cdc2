// Casts between float32 and the floats of 16 bits, and the formats that weights can be packed in.
#include "kernels/halves.h"

#include "kernels/copy.h"
#include "kernels/units.h"
#include "python/arrays.h"
#include "python/module.h"

namespace graphrt {
namespace {

// `like` is an array of the 16-bit dtype that `format` names. The result keeps the operand's layout.
nb::object cast(Format format, nb::handle like, bool widens, nb::handle array) {
  const auto half = items(like), x = widens ? items(array) : floats(array);
  if (!half || half->itemsize != 2 || !x || (widens && !same_dtype(array, like))) return declined();
  const Order order = order_of(*x);
  const Result y = widens ? Result(x->shape, order) : Result(x->shape, order, like);
  unlocked(y.size(), [&] { cast_halves(format, dense(*x, order), y); });
  return y.array;
}

}  // namespace

void define_halves(nb::module_& module) {
  nb::enum_<Format> formats(module, "Format");
  formats.value("float32", Format::kFloat32).value("float16", Format::kFloat16).value("bfloat16", Format::kBFloat16);
  formats.value("int8", Format::kInt8).value("pairs", Format::kPairs).value("tiles", Format::kTiles);
  module.def("rounded_format", rounded_format);
  nb::enum_<Unit>(module, "Unit")
      .value("vectors", Unit::kVectors)
      .value("dots", Unit::kDots)
      .value("tiles", Unit::kTiles);
  module.def("unit", unit);
  module.def("use_unit", use_unit);
  module.def("cast_halves", cast);
}

}  // namespace graphrt
