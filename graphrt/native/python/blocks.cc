// Products with weights that are quantised by block.
#include "kernels/blocks.h"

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

// x @ w.T + bias
class BlockLinear {
 public:
  BlockLinear(nb::handle codes, nb::handle scales, nb::handle zeros, Index depth, int bits, Index block, bool rounds,
              nb::handle bias, const Chain& chain)
      : weights_(checked_blocks(codes, scales, zeros, depth, bits, block)),
        rounds_(rounds),
        bias_(bias, weights_.columns),
        chain_(chain) {}

  nb::object run(nb::handle array, const nb::args& operands) const {
    const auto x = floats(array);
    if (!x || x->rank() == 0 || x->shape.from_end(1) != weights_.depth) return declined();
    Dims shape = x->shape;
    shape.from_end(1) = weights_.columns;
    const double work = 1.0 * x->size() * weights_.columns;
    return chain_.after(shape, row_major(x->rank()), operands, work, [&](const Epilogue& epilogue, float* y) {
      block_matmul(matrix_of(as_rows(*x), 0), weights_, rounds_, bias_.data(), epilogue, y);
    });
  }

 private:
  BlockWeights weights_;
  bool rounds_;
  Bias bias_;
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
}

}  // namespace graphrt
