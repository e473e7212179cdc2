#include "kernels/recurrent.h"

#include "base/threads.h"
#include "kernels/functions.h"
#include "kernels/matmul.h"

namespace graphrt {
namespace {

void multiply_states(const Sequence& sequence, const float* states, const Panels& weights, const float* bias,
                     float* y) {
  matmul({states, sequence.batch, sequence.hidden, sequence.hidden, 1}, weights, bias, {}, y);
}

Index time_of(const Sequence& sequence, Index step) { return sequence.reverse ? sequence.steps - 1 - step : step; }

// Call `cell(sample)` for each sample that has not ended, and then put its new state out.
template <class Cell>
void advance(const Sequence& sequence, Index time, Cell cell) {
  const Index hidden = sequence.hidden;
  parallel_ranges(sequence.batch, 50.0 * hidden / kLanes, [&](Index first, Index last) {
    for (Index sample = first; sample < last; sample++) {
      float* out = sequence.y + (time * sequence.batch + sample) * hidden;
      if (sequence.lengths && time >= sequence.lengths[sample]) {
        std::fill_n(out, hidden, 0.f);
      } else {
        cell(sample);
        std::copy_n(sequence.h + sample * hidden, hidden, out);
      }
    }
  });
}

}  // namespace

void lstm(const Sequence& sequence, const Panels& weights, const std::array<Index, 4>& places, float* c) {
  const Index hidden = sequence.hidden, width = 4 * hidden;
  const Buffer mixed(sequence.batch * width);
  for (Index step = 0; step < sequence.steps; step++) {
    const Index time = time_of(sequence, step);
    multiply_states(sequence, sequence.h, weights, nullptr, mixed.data());
    advance(sequence, time, [&](Index sample) {
      const float* from_input = sequence.projected + (time * sequence.batch + sample) * width;
      const float* from_state = mixed.data() + sample * width;
      for (Index i = 0; i < hidden; i += kLanes) {
        const Index left = hidden - i, at = sample * hidden + i;
        auto gate = [&](int which) {
          return load(from_input + places[which] * hidden + i, left) +
                 load(from_state + places[which] * hidden + i, left);
        };
        const Vec cell = sigmoid(gate(2)) * load(c + at, left) + sigmoid(gate(0)) * tanh(gate(3));
        store(c + at, cell, left);
        store(sequence.h + at, sigmoid(gate(1)) * tanh(cell), left);
      }
    });
  }
}

void gru(const Sequence& sequence, const GruWeights& weights) {
  const Index hidden = sequence.hidden, batch = sequence.batch;
  const Index update_at = weights.reset_first ? hidden : 0, reset_at = hidden - update_at;
  const Buffer mixed(batch * 2 * hidden), reset_state(batch * hidden), candidate(batch * hidden);
  for (Index step = 0; step < sequence.steps; step++) {
    const Index time = time_of(sequence, step);
    auto from_input = [&](Index sample, Index i, Index left) {
      return load(sequence.projected + (time * batch + sample) * 3 * hidden + i, left);
    };
    auto gate = [&](Index sample, Index i, Index left) {
      return sigmoid(from_input(sample, i, left) + load(mixed.data() + sample * 2 * hidden + i, left));
    };
    multiply_states(sequence, sequence.h, weights.gates, nullptr, mixed.data());
    for (Index sample = 0; sample < batch && !weights.linear_before_reset; sample++) {
      for (Index i = 0; i < hidden; i += kLanes) {
        const Index left = hidden - i, at = sample * hidden + i;
        store(reset_state.data() + at, gate(sample, reset_at + i, left) * load(sequence.h + at, left), left);
      }
    }
    const float* states = weights.linear_before_reset ? sequence.h : reset_state.data();
    multiply_states(sequence, states, weights.candidate, weights.candidate_bias, candidate.data());
    advance(sequence, time, [&](Index sample) {
      for (Index i = 0; i < hidden; i += kLanes) {
        const Index left = hidden - i, at = sample * hidden + i;
        Vec kept = load(candidate.data() + at, left);
        if (weights.linear_before_reset) kept *= gate(sample, reset_at + i, left);
        const Vec update = gate(sample, update_at + i, left);
        const Vec proposed = tanh(from_input(sample, 2 * hidden + i, left) + kept);
        store(sequence.h + at, (1.f - update) * proposed + update * load(sequence.h + at, left), left);
      }
    });
  }
}

}  // namespace graphrt
