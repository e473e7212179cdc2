// Ops that only make views, such as a slice or a transpose. Their bodies stay in Python, which takes microseconds. So
// where a body's views lay is remembered, for as long as its operand has the same shape and strides.
#include <memory>
#include <utility>
#include <vector>

#include "python/arrays.h"
#include "python/module.h"

namespace graphrt {
namespace {

class Views {
 public:
  // `body(x, *others)` gives a view of `x` or a tuple of them. It reads no data but that of `others`.
  explicit Views(nb::object body) : body_(std::move(body)) {}

  nb::object run(nb::handle array, const nb::args& others) {
    const auto x = items(array);
    if (!x) return call_python(body_, array, others);
    if (!fits(*x, others)) {
      nb::object result = call_python(body_, array, others);
      remember(array, *x, others, result);
      return result;
    }
    const std::shared_ptr<const Memory> memory = memory_;  // Making an array may let another thread run.
    if (!memory->is_tuple) return placed(array, *x, memory->views[0]);
    nb::list views;
    for (const View& view : memory->views) views.append(placed(array, *x, view));
    return nb::tuple(views);
  }

 private:
  struct View {
    Index offset;  // In bytes.
    Dims shape, strides;
  };

  struct Memory {
    Tensor x;
    nb::tuple others;  // A run never changes an array, so the same object has the same data.
    std::vector<View> views;
    bool is_tuple;
  };

  static nb::object placed(nb::handle array, const Tensor& x, const View& view) {
    return view_of(array, {x.data + view.offset, view.shape, view.strides, x.itemsize});
  }

  bool fits(const Tensor& x, const nb::args& others) const {
    if (!memory_ || x.shape != memory_->x.shape || x.strides != memory_->x.strides) return false;
    if (x.itemsize != memory_->x.itemsize || others.size() != memory_->others.size()) return false;
    for (size_t i = 0; i < others.size(); i++) {
      if (!others[i].is(memory_->others[i])) return false;
    }
    return true;
  }

  void remember(nb::handle array, const Tensor& x, const nb::args& others, nb::handle result) {
    Memory memory{x, others, {}, nb::isinstance<nb::tuple>(result)};
    for (nb::handle part : memory.is_tuple ? nb::borrow<nb::tuple>(result) : nb::make_tuple(result)) {
      const auto view = items(part);
      if (!view || !same_dtype(part, array) || !lies_within(*view, x)) return;
      memory.views.push_back({view->data - x.data, view->shape, view->strides});
    }
    const auto old = std::exchange(memory_, std::make_shared<const Memory>(std::move(memory)));
  }

  // The addresses of the lowest and the highest element.
  static std::pair<uintptr_t, uintptr_t> extent(const Tensor& x) {
    uintptr_t low = reinterpret_cast<uintptr_t>(x.data), high = low;
    for (int axis = 0; axis < x.rank(); axis++) {
      (x.strides[axis] < 0 ? low : high) += (x.shape[axis] - 1) * x.strides[axis] * x.itemsize;
    }
    return {low, high};
  }

  static bool lies_within(const Tensor& view, const Tensor& x) {
    return extent(view).first >= extent(x).first && extent(view).second <= extent(x).second;
  }

  nb::object body_;
  std::shared_ptr<const Memory> memory_;
};

}  // namespace

void define_views(nb::module_& module) {
  nb::class_<Views>(module, "Views").def(nb::init<nb::object>()).def("run", &Views::run);
}

}  // namespace graphrt
