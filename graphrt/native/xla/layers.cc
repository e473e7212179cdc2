// Convolutions and products. A layer is activation(convolve(x, w * factors) + bias + residual), with those five
// operands in that order.
#include "kernels/copy.h"
#include "kernels/gradients.h"
#include "kernels/layer.h"
#include "kernels/matmul.h"
#include "xla/call.h"

namespace graphrt::xla {
namespace {

Values values_of(const Tensor& x) { return {x.floats(), x.itemsize == 2}; }

// The data of `x`, which is absent or else has the shape and dtype of `like`.
float* data_like(const Tensor& x, const Tensor& like) {
  require(!x.size() || (x.shape == like.shape && x.itemsize == like.itemsize), "The arrays do not fit each other.");
  return x.size() ? x.floats() : nullptr;
}

// What makes a product write `y` as bfloat16, if it is that.
Epilogue writing(float* y, const Tensor& like) {
  return {{}, {}, like.itemsize == 2 ? reinterpret_cast<uint16_t*>(y) : nullptr, like.shape.from_end(1)};
}

void check_halves(const Call& call, const Layer& layer, const Tensor& x, const Tensor& y) {
  const bool is_plain = rounds(layer.format) && layer.w.shape[0] == 1 && (x.rank() == 2 || !call.integer("transposed"));
  const bool has_strides = layer.window[0].stride * layer.window[1].stride * layer.window[2].stride > 1;
  require(x.itemsize == 4 || (is_plain && x.shape.from_end(1) % 2 == 0 && !has_strides), "The input must be float32.");
  require(y.itemsize == 4 || (is_plain && y.shape.from_end(1) % 2 == 0 && !call.text("activation").empty()),
          "The result must be float32.");
}

// `w` is [target channels, source channels / groups, *kernel].
Layer checked_layer(const Call& call, const Tensor& input, const Tensor& output) {
  require(input.size() && output.size(), "An array is empty.");
  const Dims &x = input.shape, &y = output.shape;
  const bool transposed = call.integer("transposed");
  const Dims &source = transposed ? y : x, &target = transposed ? x : y;
  const Window window = call.window(source, target);
  const Index groups = call.integer("groups"), inputs = source.from_end(1), outputs = target.from_end(1);
  require(groups > 0 && inputs % groups == 0 && outputs % groups == 0, "The groups must divide the channels.");
  Dims given{outputs, inputs / groups};
  for (int i = 5 - x.rank(); i < 3; i++) given.push(window[i].kernel);
  call.operand(1, given);
  const Dims shape{groups, outputs / groups, inputs / groups, window[0].kernel, window[1].kernel, window[2].kernel};
  const Layer layer{x[0],
                    window,
                    {call.operand(1).data, shape, dense_strides(shape, row_major(6))},
                    call.integer("inner") != 0,
                    call.integer("half") ? rounded_format() : Format::kFloat32};
  check_halves(call, layer, input, output);
  return layer;
}

// A step that changes nothing, and leaves a copy in its operand.
void keep_copy(const Block& block, Plane copy, float, float) {
  for (Index row = 0; row < block.rows; row++) {
    const float* from = block.in + row * block.in_stride;
    float* to = reinterpret_cast<float*>(const_cast<char*>(copy.data)) + row * copy.row_stride;
    std::copy_n(from, block.columns, to);
  }
}

std::optional<Step> activation_of(const Call& call) {
  if (call.text("activation").empty()) return {};
  const auto step = find_step(call.text("activation"), call.real("alpha"), call.real("beta"));
  require(step && !step->has_operand, "There is no such activation.");
  return step;
}

Tensor matrices(const Tensor& x, bool transposed) {
  require(x.rank() == 3, "The operands must be stacks of matrices.");
  return transposed ? sorted(x, {0, 2, 1}) : x;
}

}  // namespace

// The optional sixth operand is the packed weights, and the optional second result what the activation was given.
void layer(const Call& call) {
  const Tensor x = call.any_operand(0), y = call.any_result(0);
  Layer layer = checked_layer(call, x, y);
  const bool transposed = call.integer("transposed");
  if (call.has_operand(5)) {
    require(!transposed || (x.rank() == 2 && layer.w.shape[0] == 1), "Only a matrix is packed for a transpose.");
    if (transposed) layer.w = sorted(layer.w, {0, 2, 1, 3, 4, 5});
    layer.packed = call.operand(5, {Filter(layer.w.shape, nullptr, layer.format).size()});
  }
  const Index channels = y.shape.from_end(1);
  const float *factors = call.optional_operand(2, {call.operand(1).shape[0]}),
              *bias = call.optional_operand(3, {channels});
  const auto apply = transposed && !layer.packed ? &Layer::convolve_transposed : &Layer::convolve;
  const auto activation = activation_of(call);
  const float* residual = call.optional_operand(4, y.shape);
  float* const copy = data_like(call.any_result(1), y);
  require(y.itemsize == 4 || !residual, "A layer with a residual must give float32.");
  if (copy && y.itemsize == 2) {
    (layer.*apply)(values_of(x), factors, bias, writing(copy, y), copy);
    return activate_rounded(*activation, copy, y.size(), y.floats());
  }
  Step steps[3];
  size_t count = 0;
  Epilogue epilogue = writing(y.floats(), y);
  const auto add_step = [&](const Step& step, const float* operand) {
    epilogue.operands[count] = {reinterpret_cast<const char*>(operand), operand ? channels : 0, operand ? 1 : 0};
    steps[count++] = step;
  };
  if (residual) add_step(*find_step("add", 0, 0), residual);
  if (copy) add_step(Step{keep_copy, 0, 0, true, 2}, copy);
  if (activation) add_step(*activation, nullptr);
  epilogue.steps = {steps, count};
  (layer.*apply)(values_of(x), factors, bias, epilogue, y.floats());
}

// The operands are x, w, the factors, the cotangent, and what the activation's slope is taken at. The results are the
// gradients for the layer's five operands. With an activation the last is needed, and may be the cotangent's memory.
void layer_gradient(const Call& call) {
  const Tensor x = call.any_operand(0), w = call.operand(1), cotangent = call.any_operand(3);
  const Layer layer = checked_layer(call, x, cotangent);
  const Index channels = cotangent.shape.from_end(1), rows = cotangent.size() / channels;
  const float* factors = call.optional_operand(2, {w.shape[0]});
  Values g = values_of(cotangent);
  float *for_x = data_like(call.any_result(0), x), *for_w = call.optional_result(1, w.shape);
  float *for_factors = call.optional_result(2, {w.shape[0]}), *for_bias = call.optional_result(3, {channels});
  if (const auto name = call.text("activation"); !name.empty()) {
    require(find_slope(name), "There is no such activation.");
    float *saved = data_like(call.any_operand(4), cotangent), *for_sum = data_like(call.any_result(4), cotangent);
    require(saved && for_sum, "An array is empty.");
    activation_gradient(find_slope(name), call.real("alpha"), call.real("beta"), g, saved, rows, channels, for_sum,
                        for_bias);
    g.data = for_sum;
  } else if (for_bias) {
    reduce(g.data, {1, rows, channels}, Reduction::kSum, for_bias);
  }
  const bool transposed = call.integer("transposed");
  if (for_w || for_factors) {
    layer.weight_gradients(transposed ? g : values_of(x), transposed ? values_of(x) : g, factors, for_w, for_factors);
  }
  if (for_x)
    (layer.*(transposed ? &Layer::convolve : &Layer::convolve_transposed))(g, factors, nullptr, writing(for_x, x),
                                                                           for_x);
}

void product(const Call& call) {
  const Tensor a = matrices(call.operand(0), call.integer("transpose_a"));
  const Tensor b = matrices(call.operand(1), call.integer("transpose_b"));
  require(a.shape[0] == b.shape[0] && a.shape[2] == b.shape[1], "The matrices do not fit each other.");
  batched_matmul(with_unit_stride(a, row_major(3)), b, {}, call.result(0, {a.shape[0], a.shape[1], b.shape[2]}));
}

}  // namespace graphrt::xla
