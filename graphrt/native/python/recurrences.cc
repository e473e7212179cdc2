// LSTM and GRU layers. Their weights come as [inputs, gates * hidden] and [hidden, gates * hidden].
#include <nanobind/stl/array.h>

#include "kernels/matmul.h"
#include "kernels/recurrent.h"
#include "python/module.h"
#include "python/weights.h"

namespace graphrt {
namespace {

// One call of a layer, with its checked operands and its results.
class Unrolling {
 public:
  Unrolling(const Tensor& x, Index hidden)
      : x_(x), y_({x.shape[0], x.shape[1], hidden}, {0, 1, 2}), h_({x.shape[1], hidden}, {0, 1}) {}

  bool read(nb::handle lengths, nb::handle h) { return read_lengths(lengths) && read_state(h, h_); }

  // An omitted state is zeros.
  static bool read_state(nb::handle array, const Result& state) {
    if (array.is_none()) return std::fill_n(state.floats(), state.size(), 0.f);
    const auto given = floats(array);
    if (!given || given->size() != state.size()) return false;
    copy(*given, {state.data, given->shape, dense_strides(given->shape, row_major(given->rank()))});
    return true;
  }

  template <class Steps>
  void run(const Panels& weights, const float* bias, bool reverse, Steps steps) const {
    unlocked(1.0 * y_.size() * weights.columns, [&] {
      const Buffer projected(Dims{y_.shape[0], y_.shape[1], weights.columns}.product());
      matmul(matrix_of(as_rows(x_), 0), weights, bias, {}, projected.data());
      steps(Sequence{projected.data(), y_.shape[0], y_.shape[1], y_.shape[2], lengths_.data<int64_t>(), reverse,
                     h_.floats(), y_.floats()});
    });
  }

  const Result& y() const { return y_; }
  const Result& h() const { return h_; }

 private:
  bool read_lengths(nb::handle array) {
    if (array.is_none()) return true;
    const auto given = int32s(array) ? int32s(array) : int64s(array);
    if (!given || given->shape != Dims{x_.shape[1]}) return false;
    lengths_ = Buffer(given->size(), sizeof(int64_t));
    for (Index i = 0; i < given->size(); i++) {
      const char* item = given->slice(0, i, 1).data;
      const int64_t length =
          given->itemsize == 4 ? *reinterpret_cast<const int32_t*>(item) : *reinterpret_cast<const int64_t*>(item);
      if (length < 0 || length > x_.shape[0]) return false;
      lengths_.data<int64_t>()[i] = length;
    }
    return true;
  }

  Tensor x_;
  Result y_, h_;
  Buffer lengths_;
};

std::optional<Tensor> time_major(nb::handle array, Index inputs) {
  const auto x = floats(array);
  return x && x->rank() == 3 && x->shape[2] == inputs ? x : std::nullopt;
}

class Lstm {
 public:
  Lstm(nb::handle w, nb::handle r, nb::handle bias, const std::array<Index, 4>& places, bool reverse)
      : w_(packed_matrix(w, nb::none())),
        r_(packed_matrix(r, nb::none())),
        bias_(bias, w_.columns),
        places_(places),
        reverse_(reverse) {
    require(r_.columns == 4 * r_.depth && w_.columns == r_.columns, "The weights must hold four gates.");
    for (Index place : places) require(0 <= place && place < 4, "A gate's place is 0 to 3.");
  }

  nb::object run(nb::handle array, nb::handle lengths, nb::handle h, nb::handle c) const {
    const auto x = time_major(array, w_.depth);
    if (!x) return declined();
    Unrolling call(*x, r_.depth);
    const Result cell(call.h().shape, {0, 1});
    if (!call.read(lengths, h) || !Unrolling::read_state(c, cell)) return declined();
    call.run(w_, bias_.data(), reverse_, [&](const Sequence& sequence) { lstm(sequence, r_, places_, cell.floats()); });
    return nb::make_tuple(call.y().array, call.h().array, cell.array);
  }

 private:
  Packed w_, r_;
  Bias bias_;
  std::array<Index, 4> places_;
  bool reverse_;
};

class Gru {
 public:
  // The recurrent weights come in two parts, as GruWeights has them.
  Gru(nb::handle w, nb::handle gates, nb::handle candidate, nb::handle bias, nb::handle candidate_bias,
      bool reset_first, bool linear_before_reset, bool reverse)
      : w_(packed_matrix(w, nb::none())),
        gates_(packed_matrix(gates, nb::none())),
        candidate_(packed_matrix(candidate, nb::none())),
        bias_(bias, w_.columns),
        candidate_bias_(candidate_bias, candidate_.columns),
        weights_{gates_, candidate_, candidate_bias_.data(), reset_first, linear_before_reset},
        reverse_(reverse) {
    const Index hidden = gates_.depth;
    require(w_.columns == 3 * hidden && gates_.columns == 2 * hidden && candidate_.depth == hidden &&
                candidate_.columns == hidden,
            "The weights must hold three gates.");
  }

  nb::object run(nb::handle array, nb::handle lengths, nb::handle h) const {
    const auto x = time_major(array, w_.depth);
    if (!x) return declined();
    Unrolling call(*x, gates_.depth);
    if (!call.read(lengths, h)) return declined();
    call.run(w_, bias_.data(), reverse_, [&](const Sequence& sequence) { gru(sequence, weights_); });
    return nb::make_tuple(call.y().array, call.h().array);
  }

 private:
  Packed w_, gates_, candidate_;
  Bias bias_, candidate_bias_;
  GruWeights weights_;
  bool reverse_;
};

}  // namespace

void define_recurrences(nb::module_& module) {
  using Array = nb::handle;
  const auto any = nb::arg().none();
  const auto one = nb::arg();
  nb::class_<Lstm>(module, "Lstm")
      .def(nb::init<Array, Array, Array, const std::array<Index, 4>&, bool>(), any, any, any, one, one)
      .def("run", &Lstm::run, any, any, any, any);
  nb::class_<Gru>(module, "Gru")
      .def(nb::init<Array, Array, Array, Array, Array, bool, bool, bool>(), any, any, any, any, any, one, one, one)
      .def("run", &Gru::run, any, any, any);
}

}  // namespace graphrt
