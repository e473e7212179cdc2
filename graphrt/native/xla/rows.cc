// Attention, norms, softmax and pools. A gradient's operands are those of its op, and then the op's result if that is
// needed, and the cotangent.
#include "kernels/gradients.h"
#include "kernels/norm.h"
#include "xla/call.h"

namespace graphrt::xla {
namespace {

// [batch, positions, heads, width] -> [batch, heads, positions, width]
Tensor by_head(const Tensor& x) {
  require(x.rank() == 4, "Attention's operands must have 4 dims.");
  return sorted(x, {0, 2, 1, 3});
}

// The mask broadcasts to [batch, heads, queries, keys].
Attention checked_attention(const Call& call, const Dims& y) {
  const Tensor q = by_head(call.operand(0)), k = by_head(call.operand(1)), v = by_head(call.operand(2));
  const Index batch = q.shape[0], heads = q.shape[1], queries = q.shape[2], keys = k.shape[2];
  require(k.shape == Dims{batch, heads, keys, q.shape[3]} && v.shape == Dims{batch, heads, keys, v.shape[3]} &&
              y == Dims{batch, queries, heads, v.shape[3]},
          "The queries, keys and values do not fit each other.");
  std::optional<Tensor> mask;
  if (call.has_operand(3)) {
    mask = broadcast_to(call.operand(3), {batch, heads, queries, keys});
    require(mask.has_value(), "The mask does not fit the scores.");
  }
  const bool replaces = call.integer("replaces"), zero_nan = call.integer("zero_nan");
  return {q,       sorted(k, {0, 1, 3, 2}),  v, mask, call.real("scale"), replaces, zero_nan,
          nullptr, call.integer("half") != 0};
}

struct Rows {
  explicit Rows(const Tensor& x)
      : data(x.floats()), shape(x.shape), length(shape.from_end(1)), count(x.size() / length) {}

  const float* data;
  Dims shape;
  Index length, count;
};

struct Pool {
  Pool(const Call& call, const Dims& y)
      : window(call.window(call.operand(0).shape, y)),
        x(channels_second(call.operand(0))),
        reduction(call.integer("is_max") ? Reduction::kMax : Reduction::kSum) {
    require(y.rank() > 2 && y.from_end(1) == x.channels, "A pool needs a spatial dim, and keeps the channels.");
  }

  static Tensor channels_second(const Tensor& x) {
    Order order{0, x.rank() - 1};
    for (int axis = 1; axis < x.rank() - 1; axis++) order.push(axis);
    return sorted(x, order);
  }

  Window window;
  Image x;
  Reduction reduction;
};

}  // namespace

void attention(const Call& call) { attend(checked_attention(call, call.result(0).shape), by_head(call.result(0))); }

void attention_gradient(const Call& call) {
  const Attention attention = checked_attention(call, call.operand(4).shape);
  for (int i = 0; i < 3; i++) call.result(i, call.operand(i).shape);
  graphrt::attention_gradient(attention, by_head(call.operand(4)), by_head(call.result(0)), by_head(call.result(1)),
                              by_head(call.result(2)));
}

void norm(const Call& call) {
  const Rows x(call.operand(0));
  normalize(x.data, x.count, x.length, call.integer("centre"), call.real("epsilon"),
            call.optional_operand(1, {x.length}), call.optional_operand(2, {x.length}), call.result(0, x.shape));
}

void norm_gradient(const Call& call) {
  const Rows x(call.operand(0));
  normalize_gradient(call.operand(2, x.shape), x.data, x.count, x.length, call.integer("centre"), call.real("epsilon"),
                     call.optional_operand(1, {x.length}), call.result(0, x.shape), call.result(1, {2, x.length}));
}

void softmax(const Call& call) {
  const Rows x(call.operand(0));
  graphrt::softmax(x.data, x.count, x.length, call.result(0, x.shape));
}

void softmax_gradient(const Call& call) {
  const Rows y(call.operand(0));
  graphrt::softmax_gradient(call.operand(1, y.shape), y.data, y.count, y.length, call.result(0, y.shape));
}

void mean(const Call& call) {
  const Tensor x = call.operand(0);
  require(x.rank() == 3, "A mean is taken over the second of 3 dims.");
  reduce(x.floats(), {x.shape[0], x.shape[1], x.shape[2]}, Reduction::kMean, call.result(0, {x.shape[0], x.shape[2]}));
}

void pool(const Call& call) {
  const Pool pool(call, call.result(0).shape);
  graphrt::pool(pool.x, pool.window, pool.reduction, {}, call.result(0).floats());
}

void pool_gradient(const Call& call) {
  const Tensor y = call.operand(1);
  const Pool pool(call, y.shape);
  graphrt::pool_gradient(call.operand(2, y.shape), pool.x, pool.window, pool.reduction, y.floats(),
                         call.result(0, call.operand(0).shape));
}

}  // namespace graphrt::xla
