// This file holds what the kernels of recurrent layers share. Each thread takes some samples through all the steps.
//
// Their first inputs are: the gates (sample, step, gate x unit); the recurrent kernel; the mask (sample, step) and
// recurrent dropout's factors (gate, sample, unit), each a scalar if there is none.
#pragma once

#include "functions.h"
#include "kernel.h"
#include "packed_product.h"

namespace hvdtrain::BUILD::layers {

enum RecurrentInput { kGates, kRecurrentKernel, kStepMask, kStateFactors, kOwnInputs };

// This class packs the recurrent kernel gate by gate. For the backward pass it packs each gate's transpose.
class GateWeights {
 public:
  GateWeights(const Call& call, int gates, bool transposes)
      : gates(gates), units(call.inputs[kRecurrentKernel].extent(0)), panels_(gates * packed_size(units, units)) {
    const Array &inputs = call.inputs[kGates], &mask = call.inputs[kStepMask], &factors = call.inputs[kStateFactors];
    using Shape = std::vector<int64_t>;
    require(inputs.extent(2) == gates * units && call.inputs[kRecurrentKernel].extent(1) == gates * units,
            "A recurrent layer's weights do not match.");
    require(inputs.extent(1) > 0, "A recurrent layer needs at least one step.");
    require(mask.shape.empty() || mask.shape == Shape{inputs.extent(0), inputs.extent(1)},
            "A recurrent layer's mask does not have the shape of its input.");
    require(factors.shape.empty() || factors.shape == Shape{gates, inputs.extent(0), units},
            "Recurrent dropout does not have the shape of the state.");
    for (int gate = 0; gate < gates; ++gate) {
      const Matrix own{call.inputs[kRecurrentKernel].floats() + gate * units, units, units, gates * units};
      pack_panels(transposes ? own.transposed() : own, panel(gate, 0));
    }
  }

  float* panel(int gate, int64_t column) const {
    return panels_.of(0) + gate * packed_size(units, units) + column * units;
  }

  const int gates;
  const int64_t units;

 private:
  const Workspace panels_;
};

inline void require_state(const Call& call, int input) {
  require(call.inputs[input].shape ==
              std::vector<int64_t>{call.inputs[kGates].extent(0), call.inputs[kRecurrentKernel].extent(0)},
          "A recurrent layer's initial state does not have one row of its units for each sample.");
}

// This class gives one thread its samples' rows of the arrays, and multiplies them by the gates' weights.
class Recurrence {
 public:
  Recurrence(const Call& call, const GateWeights& weights, int64_t first, int64_t end)
      : samples(end - first), steps(call.inputs[kGates].extent(1)), units(weights.units), call_(call),
        weights_(weights), first_(first), dropped_(samples, units) {}

  // Returns this thread's rows, at one step, of an array of (sample, step, width).
  Matrix at_step(const Array& array, int64_t step) const {
    const int64_t width = array.extent(2);
    return {array.floats() + (first_ * steps + step) * width, samples, width, steps * width};
  }
  // Returns this thread's rows of an array of (sample, unit).
  Matrix state_in(const Array& array) const { return {array.floats() + first_ * units, samples, units, units}; }
  Matrix of_gate(const Matrix& all, int gate) const { return all.some_columns(gate * units, units); }

  bool is_masked(int64_t sample, int64_t step) const {
    const Array& mask = call_.inputs[kStepMask];
    return !mask.shape.empty() && !mask.as<bool>()[(first_ + sample) * steps + step];
  }

  // Returns the gate to multiply in this turn. The weights may be a little larger than the cache, so each step
  // reverses the order, and starts with those that are still there.
  int gate_in_turn(int turn, int gates, int64_t step) const { return step % 2 ? gates - 1 - turn : turn; }

  // Computes result = start + dropout(state) * the gate's weights.
  void to_gate(int gate, const Matrix& state, const Matrix& start, const Matrix& result) const {
    if (has_dropout()) combine_with_factors(gate, state, dropped_, false);
    multiply_by_gate(gate, has_dropout() ? dropped_ : state, start, result);
  }

  // Adds dropout(d_gate * the gate's transposed weights) to `d_state`.
  void from_gate(int gate, const Matrix& d_gate, const Matrix& d_state) const {
    if (!has_dropout()) return multiply_by_gate(gate, d_gate, d_state, d_state);
    multiply_by_gate(gate, d_gate, {}, dropped_);
    combine_with_factors(gate, dropped_, d_state, true);
  }

  const int64_t samples, steps, units;

 private:
  bool has_dropout() const { return !call_.inputs[kStateFactors].shape.empty(); }

  void multiply_by_gate(int gate, const Matrix& left, const Matrix& start, const Matrix& result) const {
    for (int64_t column = 0; column < units; column += kPanelColumns) {
      const int64_t next = column + kPanelColumns;
      const Matrix next_panel{weights_.panel(gate, next), next < units, units * kPanelColumns, 0};
      const Matrix of_start = start.data ? start.some_columns(column, kPanelColumns) : start;
      multiply_panels(left, weights_.panel(gate, column), of_start, result.some_columns(column, kPanelColumns),
                      next_panel);
    }
  }

  void combine_with_factors(int gate, const Matrix& from, const Matrix& to, bool adds) const {
    const Array& all = call_.inputs[kStateFactors];
    for (int64_t sample = 0; sample < samples; ++sample) {
      const float* factors = all.floats() + (gate * all.extent(1) + first_ + sample) * units;
      const float* source = from.at(sample);
      float* target = to.at(sample);
      for_each_vector(units, [&](int64_t i, int64_t n) {
        const Vector dropped = load(source + i, n) * load(factors + i, n);
        store(target + i, adds ? load(target + i, n) + dropped : dropped, n);
      });
    }
  }

  const Call& call_;
  const GateWeights& weights_;
  const int64_t first_;
  const ScratchMatrix dropped_;
};

inline void add_row(const float* from, int64_t size, float* to) {
  for_each_vector(size, [&](int64_t i, int64_t n) { store(to + i, load(to + i, n) + load(from + i, n), n); });
}

inline Vector sigmoid_slope(Vector value) { return value * (1.0f - value); }
inline Vector tangent_slope(Vector value) { return 1.0f - value * value; }

}  // namespace hvdtrain::BUILD::layers
