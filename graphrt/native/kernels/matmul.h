// Matrix products: with weights that were packed ahead, and of two stacks of matrices.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/gemm.h"

namespace graphrt {

// One task of a layer, with its epilogue. It gives rows `row` onwards of the dense result `y`, which has `channels`
// columns. Those of `b`, and `bias`, stand for the result's from `column` on.
void multiply_part(const Rows& a, const Panels& b, Index first, Index last, const float* bias, const Epilogue& epilogue,
                   float* y, Index channels, Index row, Index column = 0);

// The rows of `a` have unit stride. They give rows `first_row` onwards of the dense result `y`. For a format that
// rounds, `a` may hold pairs of bfloat16, and then has half as many columns.
void matmul(const Matrix& a, const Panels& b, const float* bias, const Epilogue& epilogue, float* y,
            Index first_row = 0);

// `a` and `b` have the same leading dims, and the rows of `a` have unit stride.
void batched_matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue, float* y);

}  // namespace graphrt
