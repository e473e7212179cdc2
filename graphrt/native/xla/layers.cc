// Convolutions and products. A layer is activation(convolve(x, w * factors) + bias + residual), with those five
// operands in that order.
#include "kernels/copy.h"
#include "kernels/gradients.h"
#include "kernels/layer.h"
#include "kernels/matmul.h"
#include "xla/call.h"

namespace graphrt::xla {
namespace {

// `w` is [target channels, source channels / groups, *kernel].
Layer checked_layer(const Call& call, const Dims& x, const Dims& y) {
  const bool transposed = call.integer("transposed");
  const Dims &source = transposed ? y : x, &target = transposed ? x : y;
  const Window window = call.window(source, target);
  const Index groups = call.integer("groups"), inputs = source.from_end(1), outputs = target.from_end(1);
  require(groups > 0 && inputs % groups == 0 && outputs % groups == 0, "The groups must divide the channels.");
  Dims given{outputs, inputs / groups};
  for (int i = 5 - x.rank(); i < 3; i++) given.push(window[i].kernel);
  call.operand(1, given);
  const Dims shape{groups, outputs / groups, inputs / groups, window[0].kernel, window[1].kernel, window[2].kernel};
  return {x[0],
          window,
          {call.operand(1).data, shape, dense_strides(shape, row_major(6))},
          call.integer("inner") != 0,
          call.integer("half") ? rounded_format() : Format::kFloat32};
}

// A step that changes nothing, and leaves a copy in its operand.
void keep_copy(const Block& block, Plane copy, float, float) {
  for (Index row = 0; row < block.rows; row++) {
    const float* from = block.in + row * block.in_stride;
    float* to = reinterpret_cast<float*>(const_cast<char*>(copy.data)) + row * copy.row_stride;
    std::copy_n(from, block.columns, to);
  }
}

Tensor matrices(const Tensor& x, bool transposed) {
  require(x.rank() == 3, "The operands must be stacks of matrices.");
  return transposed ? sorted(x, {0, 2, 1}) : x;
}

}  // namespace

// The optional sixth operand is the packed weights, and the optional second result what the activation was given.
void layer(const Call& call) {
  const Tensor x = call.operand(0), y = call.result(0);
  Layer layer = checked_layer(call, x.shape, y.shape);
  const bool transposed = call.integer("transposed");
  if (call.has_operand(5)) {
    require(!transposed || (x.rank() == 2 && layer.w.shape[0] == 1), "Only a matrix is packed for a transpose.");
    if (transposed) layer.w = sorted(layer.w, {0, 2, 1, 3, 4, 5});
    layer.packed = call.operand(5, {Filter(layer.w.shape, nullptr, layer.format).size()});
  }
  const Index channels = y.shape.from_end(1);
  Step steps[3];
  size_t count = 0;
  Epilogue epilogue;
  auto add_step = [&](std::optional<Step> step, const float* operand) {
    require(step && step->has_operand == (operand != nullptr), "There is no such activation.");
    if (operand) epilogue.operands[count] = {reinterpret_cast<const char*>(operand), channels, 1};
    steps[count++] = *step;
  };
  if (const float* residual = call.optional_operand(4, y.shape)) add_step(find_step("add", 0, 0), residual);
  if (const float* copy = call.optional_result(1, y.shape)) add_step(Step{keep_copy, 0, 0, true, 2}, copy);
  if (const auto name = call.text("activation"); !name.empty()) {
    add_step(find_step(name, call.real("alpha"), call.real("beta")), nullptr);
  }
  epilogue.steps = {steps, count};
  const float* factors = call.optional_operand(2, {call.operand(1).shape[0]});
  const auto apply = transposed && !layer.packed ? &Layer::convolve_transposed : &Layer::convolve;
  (layer.*apply)(x.floats(), factors, call.optional_operand(3, {channels}), epilogue, y.floats());
}

// The operands are x, w, the factors, the cotangent, and what the activation's slope is taken at. The results are the
// gradients for the layer's five operands. With an activation the last is needed, and may be the cotangent's memory.
void layer_gradient(const Call& call) {
  const Tensor x = call.operand(0), w = call.operand(1), cotangent = call.operand(3);
  const Layer layer = checked_layer(call, x.shape, cotangent.shape);
  const Index channels = cotangent.shape.from_end(1), rows = cotangent.size() / channels;
  const float *factors = call.optional_operand(2, {w.shape[0]}), *g = cotangent.floats();
  float *for_x = call.optional_result(0, x.shape), *for_w = call.optional_result(1, w.shape);
  float *for_factors = call.optional_result(2, {w.shape[0]}), *for_bias = call.optional_result(3, {channels});
  if (const auto name = call.text("activation"); !name.empty()) {
    require(find_slope(name), "There is no such activation.");
    float* for_sum = call.result(4, cotangent.shape);
    activation_gradient(find_slope(name), call.real("alpha"), call.real("beta"), g, call.operand(4, cotangent.shape),
                        rows, channels, for_sum, for_bias);
    g = for_sum;
  } else if (for_bias) {
    reduce(g, {1, rows, channels}, Reduction::kSum, for_bias);
  }
  const bool transposed = call.integer("transposed");
  if (for_w || for_factors) {
    layer.weight_gradients(transposed ? g : x.floats(), transposed ? x.floats() : g, factors, for_w, for_factors);
  }
  if (for_x) (layer.*(transposed ? &Layer::convolve : &Layer::convolve_transposed))(g, factors, nullptr, {}, for_x);
}

void product(const Call& call) {
  const Tensor a = matrices(call.operand(0), call.integer("transpose_a"));
  const Tensor b = matrices(call.operand(1), call.integer("transpose_b"));
  require(a.shape[0] == b.shape[0] && a.shape[2] == b.shape[1], "The matrices do not fit each other.");
  batched_matmul(with_unit_stride(a, row_major(3)), b, {}, call.result(0, {a.shape[0], a.shape[1], b.shape[2]}));
}

}  // namespace graphrt::xla
