// Softmax and the normalisations, along dense rows.
#pragma once

#include "kernels/elementwise.h"

namespace graphrt {

void softmax(const float* x, Index rows, Index length, float* y);
void log_softmax(const float* x, Index rows, Index length, float* y);

// Layer norm, or without `centre` RMS norm. `scale` and `bias` have a value for each column, or are null.
void normalize(const float* x, Index rows, Index length, bool centre, float epsilon, const float* scale,
               const float* bias, float* y);

// Group norm of a dense [batch, pixels, channels]. `scale` and `bias` have a value for each channel, or are null.
void normalize_groups(const float* x, Index batch, Index pixels, Index channels, Index groups, float epsilon,
                      const float* scale, const float* bias, const Epilogue& epilogue, float* y);

}  // namespace graphrt
