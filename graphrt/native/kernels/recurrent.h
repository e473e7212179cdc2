// The steps of an LSTM or a GRU, with the usual activations. The inputs' share of the gates is computed beforehand.
#pragma once

#include <array>

#include "kernels/gemm.h"

namespace graphrt {

struct Sequence {
  const float* projected;  // [steps, batch, gates * hidden]
  Index steps, batch, hidden;
  const int64_t* lengths;  // Null, or for each sample. Past it, the output is 0 and the state stays.
  bool reverse;
  float* h;  // [batch, hidden]: the first state, and then the last.
  float* y;  // [steps, batch, hidden]
};

// `places` says where the input, output, forget and cell gates lie.
void lstm(const Sequence& sequence, const Panels& weights, const std::array<Index, 4>& places, float* c);

struct GruWeights {
  Panels gates, candidate;      // The update and reset gates; and the hidden gate.
  const float* candidate_bias;  // The recurrent one, or null. The other biases are in the projection.
  bool reset_first, linear_before_reset;
};

void gru(const Sequence& sequence, const GruWeights& weights);

}  // namespace graphrt
