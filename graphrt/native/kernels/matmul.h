// Matrix products: with weights that were packed ahead, and of two stacks of matrices.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/gemm.h"

namespace graphrt {

// The rows of `a` have unit stride. They give rows `first_row` onwards of the dense result `y`.
void matmul(const Matrix& a, const Panels& b, const float* bias, const Epilogue& epilogue, float* y,
            Index first_row = 0);

// `a` and `b` have the same leading dims, and the rows of `a` have unit stride.
void batched_matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue, float* y);

}  // namespace graphrt
