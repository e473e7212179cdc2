// Products with weights that are quantised by block.
#include "kernels/blocks.h"

#include <nanobind/stl/string_view.h>

#include "kernels/gguf.h"
#include "python/chain.h"
#include "python/module.h"
#include "python/weights.h"

namespace graphrt {
namespace {

// A dense matrix of `rows`, each of at least `columns`.
bool holds(const std::optional<Tensor>& x, Index rows, Index columns) {
  return x && x->rank() == 2 && x->shape[0] == rows && x->shape[1] >= columns && is_dense(*x, {0, 1});
}

BlockWeights checked_blocks(nb::handle code_array, nb::handle scale_array, nb::handle zero_array, Index depth, int bits,
                            Index block) {
  require(bits == 4 || bits == 8, "The codes have neither 4 bits nor 8.");
  require(depth > 0 && depth <= kLargest && block > 0 && block <= kLargest && block % 16 == 0,
          "A block is not a multiple of 16.");
  const auto codes = typed(code_array, Type::kUint8), scales = floats(scale_array);
  const Index rows = codes && codes->rank() == 2 ? codes->shape[0] : 0, blocks = ceil_div(depth, block);
  require(holds(codes, rows, ceil_div(depth * bits, 8)), "The codes do not fill the matrix.");
  require(holds(scales, rows, blocks) && scales->shape[1] == blocks, "There is not one scale for each block.");
  const auto packed = typed(zero_array, Type::kUint8), plain = floats(zero_array);
  require(zero_array.is_none() || holds(packed, rows, ceil_div(blocks * bits, 8)) ||
              (holds(plain, rows, blocks) && plain->shape[1] == blocks),
          "There is not one zero point for each block.");
  return BlockWeights(*codes, *scales, packed ? packed : plain, depth, bits, block);
}

// `multiply(rows, epilogue, y)` computes the product of `array` and a matrix of that depth and those columns.
template <class Multiply>
nb::object product(nb::handle array, Index depth, Index columns, const Chain& chain, const nb::args& operands,
                   Multiply multiply) {
  const auto x = floats(array);
  if (!x || x->rank() == 0 || x->shape.from_end(1) != depth) return declined();
  Dims shape = x->shape;
  shape.from_end(1) = columns;
  return chain.after(shape, row_major(x->rank()), operands, 1.0 * x->size() * columns,
                     [&](const Epilogue& epilogue, float* y) { multiply(matrix_of(as_rows(*x), 0), epilogue, y); });
}

class BlockLinear {
 public:
  BlockLinear(nb::handle codes, nb::handle scales, nb::handle zeros, Index depth, int bits, Index block, bool rounds,
              nb::handle bias, const Chain& chain)
      : weights_(checked_blocks(codes, scales, zeros, depth, bits, block)),
        rounds_(rounds),
        bias_(bias, weights_.columns),
        chain_(chain) {}

  nb::object run(nb::handle array, const nb::args& operands) const {
    return product(array, weights_.depth, weights_.columns, chain_, operands,
                   [&](const Matrix& x, const Epilogue& epilogue, float* y) {
                     block_matmul(x, weights_, rounds_, bias_.data(), epilogue, y);
                   });
  }

 private:
  BlockWeights weights_;
  bool rounds_;
  Bias bias_;
  Chain chain_;
};

// It reads the blocks where they lie, and keeps their array.
class GgufLinear {
 public:
  GgufLinear(nb::object array, std::string_view name, Index depth, Index columns, const Chain& chain)
      : array_(array), depth_(depth), columns_(columns), chain_(chain) {
    const auto format = find_gguf_format(name);
    const auto data = typed(array, Type::kUint8);
    require(format && depth > 0 && depth <= kLargest && depth % format->numbers == 0, "A row is not whole blocks.");
    require(data && data->shape == Dims{columns, depth / format->numbers * format->bytes} && is_dense(*data, {0, 1}),
            "The blocks do not fill the matrix.");
    format_ = *format, blocks_ = reinterpret_cast<const uint8_t*>(data->data);
  }

  nb::object run(nb::handle array, const nb::args& operands) const {
    return product(array, depth_, columns_, chain_, operands, [&](const Matrix& x, const Epilogue& epilogue, float* y) {
      gguf_matmul(x, format_, blocks_, columns_, epilogue, y);
    });
  }

 private:
  nb::object array_;
  const uint8_t* blocks_;
  GgufFormat format_;
  Index depth_, columns_;
  Chain chain_;
};

}  // namespace

void define_blocks(nb::module_& module) {
  using Array = nb::handle;
  const auto any = nb::arg().none();
  nb::class_<BlockLinear>(module, "BlockLinear")
      .def(nb::init<Array, Array, Array, Index, int, Index, bool, Array, const Chain&>(), any, any, any, nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), any, nb::arg())
      .def("run", &BlockLinear::run);
  nb::class_<GgufLinear>(module, "GgufLinear")
      .def(nb::init<nb::object, std::string_view, Index, Index, const Chain&>(), any, nb::arg(), nb::arg(), nb::arg(),
           nb::arg())
      .def("run", &GgufLinear::run);
}

}  // namespace graphrt
