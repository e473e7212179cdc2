// Backward passes. `cotangent` is the gradient for an op's result, and has its shape. Arrays are dense, and images
// channels-last.
#pragma once

#include <functional>
#include <string_view>

#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/reduce.h"

namespace graphrt {

// Multiplies `count` cotangents by an activation's slope at `x`. `y` may be `cotangent`.
using Slope = void (*)(const float* cotangent, const float* x, Index count, float alpha, float beta, float* y);

// That of the step of this name, or null. For "relu" and "clip", the activation's result serves as `x` too.
Slope find_slope(std::string_view name);

// Apply `slope` to a matrix, and sum each column of the result if `sums` is not null. `x` and `y` are bfloat16 if the
// cotangent is.
void activation_gradient(Slope slope, float alpha, float beta, Values cotangent, const float* x, Index rows,
                         Index columns, float* y, float* sums);

// The forward pass of an activation whose operand is kept for that, from bfloat16 to bfloat16.
void activate_rounded(const Step& step, const float* x, Index count, float* y);

// For `softmax` with the result `y`. A row of NaN has the gradient 0.
void softmax_gradient(const float* cotangent, const float* y, Index rows, Index length, float* for_x);

// For `normalize`. `sums` gets two rows: the gradient for the scale, and that for the bias.
void normalize_gradient(const float* cotangent, const float* x, Index rows, Index length, bool centre, float epsilon,
                        const float* scale, float* for_x, float* sums);

// For `pool`, with a sum or a maximum, and the result `y`. The first of equal maxima gets the gradient.
void pool_gradient(const float* cotangent, const Image& x, const Window& window, Reduction reduction, const float* y,
                   float* for_x);

// For `convolve_depthwise`: the gradient for its weights, and its transpose.
void depthwise_gradient(const Image& x, const Window& window, const float* cotangent, float* for_weights);
void spread_depthwise(const Image& y, const Window& window, const float* weights, const float* bias,
                      const Epilogue& epilogue, float* x);

// The gradient for the weights of a convolution in one group, in Winograd's form, unless that does not pay.
// `finish(output, sums, pitch)` gets tap t of input i as sums[t * pitch + i], on any thread.
using RowSink = std::function<void(Index, const float*, Index)>;
bool winograd_gradient(const Image& x, const Window& window, const Image& cotangent, const RowSink& finish);

// For `attend`. The rows of all tensors have unit stride, so `for_k` is [..., keys, width].
void attention_gradient(const Attention& attention, const Tensor& cotangent, const Tensor& for_q, const Tensor& for_k,
                        const Tensor& for_v);

}  // namespace graphrt
