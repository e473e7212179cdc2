// Convolutions. Their operands and results have the shape [batch, channels, *space], with the channels innermost.
#include <nanobind/stl/vector.h>

#include <numeric>

#include "kernels/matmul.h"
#include "kernels/rounding.h"
#include "kernels/separable.h"
#include "python/chain.h"
#include "python/geometry.h"
#include "python/module.h"
#include "python/weights.h"

namespace graphrt {
namespace {

// What a convolution and its transpose both keep.
struct Layer {
  Layer(const Geometry& geometry, nb::handle bias, const Chain& chain)
      : geometry(geometry), bias(bias, geometry.outputs()), chain(chain) {}

  // `compute(x, epilogue, y)` gets the input with its channels innermost, unless it `takes_planes`.
  template <class Compute>
  nb::object run(const Tensor& x, const Window& placed, const nb::args& operands, Compute compute, bool rounds = false,
                 bool takes_planes = false) const {
    const Dims shape = geometry.result_shape(x.shape[0], placed);
    const Order order = channels_last(x.rank());
    return chain.after(
        shape, order, operands, geometry.work(shape),
        [&](const Epilogue& epilogue, float* y) { compute(takes_planes ? x : in_words(x, order), epilogue, y); },
        rounds);
  }

  Geometry geometry;
  Bias bias;
  Chain chain;
};

class Conv {
 public:
  // An `inner` layer may use Winograd's form. With a format that rounds, even a depthwise one takes and gives bfloat16.
  Conv(const Geometry& geometry, nb::handle weights, nb::handle factors, nb::handle bias, const Chain& chain,
       bool inner, Format format)
      : layer_(geometry, bias, chain), inner_(inner), rounds_(rounds(checked_format(format))) {
    const Tensor w = geometry.checked(floats(weights));
    const float* scales = checked_vector(factors, geometry.outputs());
    if (w.shape[0] > 1 && w.shape[1] == 1 && w.shape[2] == 1) {
      pack_depthwise(w, scales);
    } else {
      filter_.emplace(w, scales, format);
    }
  }

  nb::object run(nb::handle array, const nb::args& operands) {
    if (!filter_) return run_depthwise(array, operands);
    const auto x = floats_or_pairs(array, 1, rounds_ && filter_->inputs % 2 == 0);
    const auto window = x ? layer_.geometry.place(x->shape) : std::nullopt;
    if (!window) return declined();
    const bool winograd = prepare_winograd(*window, x->shape[0]);
    const auto compute = [&](const Tensor& input, const Epilogue& epilogue, float* y) {
      const Image image(input);
      const auto rows = as_matrix(input, *window);
      if (rows) return matmul(*rows, filter_->group(0), layer_.bias.data(), epilogue, y);
      convolve_images({&image, 1}, *window, winograd, epilogue, y);
    };
    const bool takes_planes = filter_->is_padded && x->shape[1] == 3 && x->strides.from_end(1) == 1;
    return layer_.run(*x, *window, operands, compute, rounds_, takes_planes);
  }

  // The layer on the concatenation of `arrays` along their channels. They are read where they lie, or else rounded into
  // one image. It declines those that are not channels-last, or that would make short runs of floats.
  nb::object run_joined(const nb::tuple& arrays, const nb::args& operands) {
    std::vector<Tensor> parts;
    Index channels = 0, length = 0, halves = 0;
    for (nb::handle array : arrays) {
      const auto part = floats_or_pairs(array, 1, rounds_);
      if (!part || part->rank() < 3 || !is_in_words(*part, 1)) return declined();
      parts.push_back(*part), channels += part->shape[1], length = std::gcd(length, part->shape[1]);
      halves += part->itemsize == 2;
    }
    if (!filter_ || filter_->groups > 1 || parts.empty()) return declined();
    Dims shape = parts[0].shape;
    for (const Tensor& part : parts) {
      if (shape[1] = part.shape[1]; part.shape != shape) return declined();
    }
    shape[1] = channels;
    const auto window = layer_.geometry.place(shape);
    if (!window) return declined();
    const bool winograd = prepare_winograd(*window, shape[0]);
    const double uses = layer_.geometry.work(layer_.geometry.result_shape(shape[0], *window)) / shape.product();
    const bool is_mixed = halves && halves < std::ssize(parts);
    // With many uses, starting the runs would cost more than the copy.
    const bool in_place =
        length >= kShortestRun && (!rounds_ || length % 2 == 0) && (winograd || (uses <= 16 * length && !is_mixed));
    if (!in_place && !(rounds_ && length % 2 == 0)) return declined();
    const auto compute = [&](const Tensor&, const Epilogue& epilogue, float* y) {
      std::vector<Image> images;
      for (const Tensor& part : parts) {
        const Index step = in_place && !winograd ? length : part.shape[1];
        for (Index at = 0; at < part.shape[1]; at += step) images.emplace_back(part.slice(1, at, step));
      }
      const Held whole = in_place ? Held() : rounded_image(images, *window);
      convolve_images(in_place ? images : std::vector{Image(whole)}, *window, winograd, epilogue, y);
    };
    return layer_.run(parts[0], *window, operands, compute, rounds_);
  }

  // This depthwise layer between its neighbours: a product or steps before it, and a product after it. Any may be null.
  // It declines where one layer at a time is faster. `operands` are for the last one's chain.
  nb::object run_between(const Conv* before, const Chain* first_steps, const Conv* after, nb::handle array,
                         const nb::args& operands) const {
    const Geometry& geometry = layer_.geometry;
    const auto x =
        first_steps ? typed(array, first_steps->input()) : floats_or_pairs(array, 1, (before ? before : this)->rounds_);
    if (filter_ || !x || x->rank() != 4 || (before && first_steps)) return declined();
    const Type type = first_steps ? first_steps->input() : x->itemsize == 2 ? Type::kBFloat16 : Type::kFloat32;
    const Index channels = geometry.outputs();
    const auto window = geometry.place({x->shape[0], channels, x->shape[2], x->shape[3]});
    const bool codes = first_steps || layer_.chain.output() != Type::kFloat32;
    if (!window || !Separable::pays(x->shape[0], *window, channels, before, after, codes)) return declined();
    if (before ? !before->is_product(x->shape[1], channels, x->shape) : x->shape[1] != channels) return declined();
    Dims shape = geometry.result_shape(x->shape[0], *window);
    if (after && !after->is_product(channels, after->layer_.geometry.outputs(), shape)) return declined();
    const auto first = before        ? before->layer_.chain.in_passing(4)
                       : first_steps ? first_steps->in_passing(4)
                                     : Epilogue{};
    const auto middle = after ? layer_.chain.in_passing(4) : Epilogue{};
    if (!first || !middle) return declined();
    const Layer& last = after ? after->layer_ : layer_;
    shape[1] = last.geometry.outputs();
    const auto compute = [&](const Epilogue& epilogue, Type result, char* y) {
      const Held image = in_words(*x, channels_last(4));
      const auto expand = before ? std::optional(before->as_product(*first)) : std::nullopt;
      const auto project = after ? std::optional(after->as_product(epilogue)) : std::nullopt;
      Separable{image,
                type,
                expand ? &*expand : nullptr,
                first_steps ? &*first : nullptr,
                *window,
                channels,
                as_depthwise(after ? *middle : epilogue),
                project ? &*project : nullptr,
                result}
          .convolve(y);
    };
    return last.chain.after_any(shape, channels_last(4), operands, last.geometry.work(shape),
                                {.rounds = (after ? after : this)->rounds_, .any_type = !after}, compute);
  }

 private:
  static constexpr Index kShortestRun = 16;

  // Whether to use Winograd's form. Python's lock must be held.
  bool prepare_winograd(const Window& window, Index batch) {
    const bool pays = inner_ && WinogradFilter::pays(*filter_, window, batch);
    if (pays && !winograd_) winograd_.emplace(*filter_, window);
    return pays;
  }

  void convolve_images(Images x, const Window& window, bool winograd, const Epilogue& epilogue, float* y) const {
    if (winograd) return winograd_->convolve(x, window, layer_.bias.data(), epilogue, y);
    convolve(x, window, *filter_, layer_.bias.data(), epilogue, y);
  }

  nb::object run_depthwise(nb::handle array, const nb::args& operands) const {
    if (nb::object y = run_between(nullptr, nullptr, nullptr, array, operands); !y.is(declined())) return y;
    const auto x = floats_or_pairs(array, 1, rounds_);
    const auto window = x ? layer_.geometry.place(x->shape) : std::nullopt;
    if (!window) return declined();
    const auto compute = [&](const Tensor& image, const Epilogue& epilogue, float* y) {
      convolve_depthwise(Image(image), *window, as_depthwise(epilogue), y);
    };
    return layer_.run(*x, *window, operands, compute, rounds_);
  }

  void pack_depthwise(const Tensor& w, const float* scales) {
    const Index channels = w.shape[0], taps = w.size() / channels, pitch = Separable::pitch_for(channels);
    depthwise_ = Buffer(taps * pitch);
    const Dims padded{pitch, 1, 1, w.shape[3], w.shape[4], w.shape[5]};
    copy(w, {depthwise_.data<char>(), w.shape, dense_strides(padded, with_innermost(row_major(6), 0))});
    for (Index tap = 0; scales && tap < taps; tap++) {
      for (Index i = 0; i < channels; i++) depthwise_.data()[tap * pitch + i] *= scales[i];
    }
  }

  Depthwise as_depthwise(const Epilogue& epilogue) const {
    return {depthwise_.data(), Separable::pitch_for(layer_.geometry.outputs()), layer_.bias.data(), epilogue};
  }
  Pointwise as_product(const Epilogue& epilogue) const { return {filter_->group(0), layer_.bias.data(), epilogue}; }

  // Whether it is a plain product of these sizes on an image of `shape`. The matrix unit wants larger blocks than a
  // row.
  bool is_product(Index inputs, Index outputs, const Dims& shape) const {
    const auto window = filter_ ? layer_.geometry.place({shape[0], inputs, shape[2], shape[3]}) : std::nullopt;
    return window && is_pointwise(*window) && filter_->outputs == outputs && filter_->format != Format::kTiles;
  }

  bool is_pointwise(const Window& window) const { return filter_->groups == 1 && graphrt::is_pointwise(window); }

  // The input as a matrix, if the convolution is a plain product of that.
  std::optional<Matrix> as_matrix(const Tensor& x, const Window& window) const {
    if (!is_pointwise(window)) return {};
    const auto rows = reshaped(sorted(x, channels_last(x.rank())), {x.size() / x.shape[1], x.shape[1]});
    return rows ? std::optional(words_of(*rows)) : std::nullopt;
  }

  Layer layer_;
  bool inner_, rounds_;
  std::optional<Filter> filter_;
  std::optional<WinogradFilter> winograd_;
  Buffer depthwise_;
};

class ConvTranspose {
 public:
  ConvTranspose(const Geometry& geometry, nb::handle w, nb::handle factors, nb::handle bias, const Chain& chain,
                Format format)
      : layer_(geometry, bias, chain),
        filter_(geometry.checked(floats(w)), checked_vector(factors, geometry.outputs()),
                with_few_phases(geometry.window()), exact(format)) {}

  // `crops` are the outputs left out at the start of each axis, and `sizes` those that are kept.
  nb::object run(const Ints& crops, const Ints& sizes, nb::handle array, const nb::args& operands) const {
    const Geometry& geometry = layer_.geometry;
    const auto x = floats(array);
    if (!x || !geometry.takes(x->shape)) return declined();
    if (!all_within(crops, geometry.space(), -kLargest) || !all_within(sizes, geometry.space(), 1)) return declined();
    Window window = geometry.window();
    for (int i = 0; i < geometry.space(); i++) {
      Axis& axis = geometry.axis(window, i);
      axis.size = x->shape[2 + i], axis.before = crops[i], axis.count = sizes[i];
    }
    return layer_.run(*x, window, operands, [&](const Tensor& image, const Epilogue& epilogue, float* y) {
      filter_.convolve(Image(image), window, layer_.bias.data(), epilogue, y);
    });
  }

 private:
  static Format exact(Format format) {
    require(!rounds(format), "A transposed convolution does not round.");
    return format;
  }

  static const Window& with_few_phases(const Window& window) {
    require(1.0 * window[0].stride * window[1].stride * window[2].stride <= 4096, "The strides are too large.");
    return window;
  }

  Layer layer_;
  TransposedFilter filter_;
};

}  // namespace

void define_convolutions(nb::module_& module) {
  using Array = nb::handle;
  const auto any = nb::arg().none();
  const auto one = nb::arg();
  nb::class_<Geometry>(module, "Geometry").def(nb::init<const Ints&, const Ints&, const Ints&, const Ints&, int>());
  nb::class_<Conv>(module, "Conv")
      .def(nb::init<const Geometry&, Array, Array, Array, const Chain&, bool, Format>(), one, any, any, any, one, one,
           one)
      .def("run", &Conv::run)
      .def("run_joined", &Conv::run_joined)
      .def("run_between", &Conv::run_between, any, any, any, any, nb::arg("operands"));
  nb::class_<ConvTranspose>(module, "ConvTranspose")
      .def(nb::init<const Geometry&, Array, Array, Array, const Chain&, Format>(), one, any, any, any, one, one)
      .def("run", &ConvTranspose::run);
}

}  // namespace graphrt
