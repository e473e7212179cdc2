// Attention over a cache, rotary embeddings, and the cache's growth.
#include "kernels/decoding.h"

#include <cmath>
#include <vector>

#include "kernels/attention.h"
#include "kernels/copy.h"
#include "python/heads.h"
#include "python/module.h"

namespace graphrt {
namespace {

// Integers, in row-major order. None is further from 0 than a dim can be.
std::optional<std::vector<Index>> integers(nb::handle array) {
  const auto wide = int64s(array), x = wide ? wide : int32s(array);
  if (!x) return {};
  std::vector<Index> values(x->size());
  for (Index i = 0; i < x->size(); i++) {
    const Index at = x->offset(i, x->rank());
    values[i] = wide ? reinterpret_cast<const int64_t*>(x->data)[at] : reinterpret_cast<const int32_t*>(x->data)[at];
    if (values[i] < -kLargest || values[i] > kLargest) return {};
  }
  return values;
}

// An integer for each sample, from one for each, one for all, or None for `otherwise`.
std::optional<std::vector<Index>> per_sample(nb::handle array, Index batch, Index otherwise) {
  const auto values = array.is_none() ? std::vector{otherwise} : integers(array);
  if (values && values->size() == 1) return std::vector(batch, values->front());
  return values && std::ssize(*values) == batch ? values : std::nullopt;
}

// `x` as [batch, heads, time, width]. One of rank 3 is [batch, time, heads * width].
std::optional<Tensor> by_head(const Tensor& x, Index heads) {
  if (x.rank() == 4) return x;
  if (x.rank() != 3 || heads < 1 || x.shape[2] % heads) return {};
  const Index width = x.shape[2] / heads;
  return Tensor{
      x.data, {x.shape[0], heads, x.shape[1], width}, {x.strides[0], width * x.strides[2], x.strides[1], x.strides[2]}};
}

Tensor transposed(Tensor x) {
  std::swap(x.shape.from_end(1), x.shape.from_end(2)), std::swap(x.strides.from_end(1), x.strides.from_end(2));
  return x;
}

Held with_dense_rows(const Tensor& x) { return with_unit_stride(x, row_major(x.rank())); }

// The op `attention`. Without `heads` they are 0, and without a scale that is NaN.
class CachedAttention {
 public:
  CachedAttention(Index heads, float scale, Index before, Index after, float softcap)
      : heads_(heads), scale_(scale), before_(before), after_(after), softcap_(softcap) {
    require(std::max(before, after) <= 4 * kLargest && std::min(before, after) >= 0, "The window is out of range.");
    require(!(softcap > 0) || scale != scale || std::isnormal(softcap / scale), "The cap does not suit the scale.");
  }

  nb::object run(nb::handle queries, nb::handle keys, nb::handle values, nb::handle shifts, nb::handle offset_array,
                 nb::handle length_array, nb::handle sink_array, bool replaces) const {
    const auto given = floats(queries), k = floats(keys), v = floats(values), mask = floats(shifts);
    const auto q = given ? by_head(*given, heads_) : std::nullopt;
    if (!q || !k || !v || k->rank() != 4 || v->rank() != 4 || (!mask && !shifts.is_none())) return declined();
    const Index batch = q->shape[0], heads = q->shape[1], time = q->shape[2], width = q->shape[3];
    const Index groups = k->shape[1], count = k->shape[2];
    if (heads % groups || k->shape != Dims{batch, groups, count, width}) return declined();
    if (v->shape.without_last(1) != k->shape.without_last(1) || (mask && mask->rank() == 0)) return declined();
    const Index masked = mask ? std::min(count, mask->shape.from_end(1)) : count;
    auto offsets = per_sample(offset_array, batch, 0), lengths = per_sample(length_array, batch, count);
    const auto sinks = optional_vector(sink_array, heads);
    if (!offsets || !lengths || !sinks) return declined();
    Index seen = 1;
    for (Index& length : *lengths) seen = std::max(seen, length = std::clamp<Index>(length, 0, masked));
    const Dims scores{batch, heads, time, seen}, leading{batch, groups, heads / groups};
    const Held cut = mask ? with_dense_rows(mask->slice(mask->rank() - 1, 0, seen)) : Held();
    const auto spread = mask ? broadcast_to(cut, scores) : std::nullopt;
    if (mask && !spread) return declined();

    const Dims shape =
        given->rank() == 4 ? Dims{batch, heads, time, v->shape[3]} : Dims{batch, time, heads * v->shape[3]};
    const Result y(shape, row_major(shape.rank()));
    unlocked(1.0 * scores.product() * width, [&] {
      const Held rows = with_dense_rows(*q);
      const Rules rules{heads, offsets->data(), lengths->data(), before_, after_, *sinks, softcap_};
      const float scale = scale_ == scale_ ? scale_ : 1 / std::sqrt(static_cast<float>(width));
      attend({in_groups(rows, groups), repeated(transposed(k->slice(2, 0, seen)), leading[2]),
              repeated(v->slice(2, 0, seen), leading[2]), spread ? std::optional(in_groups(*spread, groups)) : spread,
              scale, replaces, false, &rules},
             in_groups(*by_head(y, heads), groups));
    });
    return y.array;
  }

 private:
  Index heads_;
  float scale_;
  Index before_, after_;
  float softcap_;
};

// Each token's row of the tables, for [batch, time].
std::optional<std::vector<Index>> rows_at(nb::handle positions, Index batch, Index time, Index rows) {
  const auto given = items(positions);
  if (!given) return {};
  auto places = given->rank() < 2 ? per_sample(positions, batch, 0) : integers(positions);
  const auto spread =
      broadcast_to({nullptr, given->shape, dense_strides(given->shape, row_major(given->rank()))}, {batch, time});
  if (!places || (given->rank() >= 2 && !spread)) return {};
  std::vector<Index> found(batch * time);
  for (Index i = 0; i < batch * time; i++) {
    found[i] = given->rank() < 2 ? (*places)[i / time] + i % time : (*places)[spread->offset(i, 2)];
    if (found[i] < 0 || found[i] >= rows) return {};
  }
  return found;
}

Held looked_up(const Tensor& table, const std::vector<Index>& rows, const Dims& shape) {
  Held found(shape, row_major(3));
  float* to = found.floats();
  for (const Index row : rows) {
    for (Index i = 0; i < shape[2]; i++) *to++ = table.floats()[row * table.strides[0] + i * table.strides[1]];
  }
  return found;
}

// The op `rotary_embedding`. Without `heads` or `size`, they are 0.
nb::object rotary_embedding(Index heads, Index size, bool interleaved, nb::handle array, nb::handle cosines,
                            nb::handle sines, nb::handle positions) {
  const auto x = floats(array), cos = floats(cosines), sin = floats(sines);
  if (!x || !cos || !sin || x->rank() < 3 || cos->shape != sin->shape) return declined();
  if (cos->rank() != (positions.is_none() ? 3 : 2)) return declined();
  const Index pairs = size ? size / 2 : cos->shape.from_end(1);
  if (pairs < 1 || pairs > cos->shape.from_end(1)) return declined();
  if (!heads) heads = x->shape.from_end(1) / (2 * pairs);
  const auto split = by_head(*x, heads);
  if (!split || split->shape[3] < 2 * pairs) return declined();
  const Dims tokens{split->shape[0], split->shape[2], pairs};
  Held tables[2];
  if (positions.is_none()) {
    tables[0] = with_dense_rows(cos->slice(2, 0, pairs)), tables[1] = with_dense_rows(sin->slice(2, 0, pairs));
  } else if (const auto rows = rows_at(positions, tokens[0], tokens[1], cos->shape[0])) {
    tables[0] = looked_up(*cos, *rows, tokens), tables[1] = looked_up(*sin, *rows, tokens);
  } else {
    return declined();
  }
  const auto c = broadcast_to(tables[0], tokens), s = broadcast_to(tables[1], tokens);
  if (!c || !s) return declined();
  const Result y(x->shape, row_major(x->rank()));
  unlocked(x->size(), [&] {
    rotate(with_dense_rows(*split), repeated(*c, split->shape[1]), repeated(*s, split->shape[1]),
           {pairs, interleaved, 0}, *by_head(y, heads));
  });
  return y.array;
}

nb::object rotate_halves(nb::handle array, nb::handle cosines, nb::handle sines) {
  const auto x = floats(array), cos = floats(cosines), sin = floats(sines);
  if (!x || !cos || !sin || x->rank() < 2 || x->shape.from_end(1) % 2) return declined();
  const auto c = broadcast_to(*cos, x->shape), s = broadcast_to(*sin, x->shape);
  if (!c || !s) return declined();
  const Index pairs = x->shape.from_end(1) / 2;
  const Result y(x->shape, row_major(x->rank()));
  unlocked(x->size(),
           [&] { rotate(with_dense_rows(*x), with_dense_rows(*c), with_dense_rows(*s), {pairs, false, pairs}, y); });
  return y.array;
}

nb::object extended(nb::handle past_array, nb::handle added_array, nb::handle start_array, Index length) {
  const auto past = floats(past_array), added = floats(added_array), given = items(start_array);
  if (!added || added->rank() != 4 || (!past && !past_array.is_none()) || length > kLargest) return declined();
  Dims shape = added->shape;
  if (past && past->rank() == 4) shape[2] = past->shape[2];
  if ((past && past->shape != shape) || !given || given->shape != Dims{shape[0]}) return declined();
  shape[2] = std::max(past ? shape[2] : 0, length);
  const auto starts = integers(start_array);
  const auto fits = [&](Index start) { return start >= 0 && start + added->shape[2] <= shape[2]; };
  if (!starts || !std::ranges::all_of(*starts, fits)) return declined();
  const Result y(shape, row_major(4));
  unlocked(y.size(), [&] {
    const Held kept = past ? with_dense_rows(*past) : Held();
    extend_cache(past ? std::optional<Tensor>(kept) : past, with_dense_rows(*added), starts->data(), y);
  });
  return y.array;
}

}  // namespace

void define_decoding(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<CachedAttention>(module, "CachedAttention")
      .def(nb::init<Index, float, Index, Index, float>())
      .def("run", &CachedAttention::run, any, any, any, any, any, any, any, nb::arg());
  module.def("rotary_embedding", rotary_embedding, nb::arg(), nb::arg(), nb::arg(), any, any, any,
             nb::arg("positions").none() = nb::none());
  module.def("rotate_halves", rotate_halves);
  module.def("extend_cache", extended, any, any, any, nb::arg());
}

}  // namespace graphrt
