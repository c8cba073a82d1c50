// These kernels run a GRU over whole sequences. Its reset gate applies after the recurrent product. A masked step
// passes the state on. See recurrence.h for the first inputs.
#include "recurrence.h"

namespace hvdtrain::BUILD::layers {
namespace {

enum Gate { kUpdateGate, kResetGate, kCandidate, kGateCount };

// Activates one sample's gates, and advances its state by a step. `recalled` receives the state's share of the
// candidate. `gates` may be the same memory as `of_inputs`.
void advance(int64_t units, const float* of_inputs, const float* of_state, float* gates, float* recalled,
             float* hidden) {
  for_each_vector(kCandidate * units, [&](int64_t i, int64_t n) {
    store(gates + i, sigmoid(load(of_inputs + i, n) + load(of_state + i, n)), n);
  });
  for_each_vector(units, [&](int64_t i, int64_t n) {
    const int64_t at = kCandidate * units + i;
    const Vector update = load(gates + kUpdateGate * units + i, n), reset = load(gates + kResetGate * units + i, n);
    const Vector candidate = hyperbolic_tangent(multiply_add(reset, load(of_state + at, n), load(of_inputs + at, n)));
    store(gates + at, candidate, n);
    store(recalled + i, load(of_state + at, n), n);
    store(hidden + i, multiply_add(update, load(hidden + i, n), (1.0f - update) * candidate), n);
  });
}

// Writes the gradients of both shares of one sample's gates at one step. It leaves in `d_hidden` only what reaches
// the earlier state without passing through the recurrent weights.
void retreat(int64_t units, const float* gates, const float* recalled, const float* old_hidden, float* d_of_inputs,
             float* d_of_state, float* d_hidden) {
  for_each_vector(units, [&](int64_t i, int64_t n) {
    const auto gate = [&](Gate which) { return load(gates + which * units + i, n); };
    const auto write = [&](Gate which, Vector of_inputs, Vector of_state) {
      store(d_of_inputs + which * units + i, of_inputs, n);
      store(d_of_state + which * units + i, of_state, n);
    };
    const Vector update = gate(kUpdateGate), reset = gate(kResetGate), candidate = gate(kCandidate);
    const Vector given = load(d_hidden + i, n);
    const Vector d_update = given * (load(old_hidden + i, n) - candidate) * sigmoid_slope(update);
    const Vector d_candidate = given * (1.0f - update) * tangent_slope(candidate);
    const Vector d_reset = d_candidate * load(recalled + i, n) * sigmoid_slope(reset);
    write(kUpdateGate, d_update, d_update);
    write(kResetGate, d_reset, d_reset);
    write(kCandidate, d_candidate, d_candidate * reset);
    store(d_hidden + i, given * update, n);
  });
}

}  // namespace

// The first input holds the inputs' share of the gates. Further inputs: the first state; the recurrent bias.
// Outputs: the state after each step; the last state; and for the backward pass the activated gates, the state
// before each step, and its share of the candidate.
KERNEL(gru) {
  const GateWeights weights(call, kGateCount, false);
  require_state(call, kOwnInputs);
  call.in_parallel(call.inputs[kGates].extent(0), [&](int64_t first, int64_t end) {
    const Recurrence own(call, weights, first, end);
    const ScratchMatrix hidden(own.samples, own.units), of_state(own.samples, kGateCount * own.units);
    const Matrix bias{call.inputs[kOwnInputs + 1].floats(), own.samples, of_state.columns, 0};
    copy_matrix(own.state_in(call.inputs[kOwnInputs]), hidden);
    for (int64_t step = 0; step < own.steps; ++step) {
      const Matrix of_inputs = own.at_step(call.inputs[kGates], step), gates = own.at_step(call.outputs[2], step);
      const Matrix recalled = own.at_step(call.outputs[4], step);
      copy_matrix(hidden, own.at_step(call.outputs[3], step));
      for (int turn = 0; turn < kGateCount; ++turn) {
        const int gate = own.gate_in_turn(turn, kGateCount, step);
        own.to_gate(gate, hidden, own.of_gate(bias, gate), own.of_gate(of_state, gate));
      }
      for (int64_t sample = 0; sample < own.samples; ++sample)
        if (!own.is_masked(sample, step))
          advance(own.units, of_inputs.at(sample), of_state.at(sample), gates.at(sample), recalled.at(sample),
                  hidden.at(sample));
      copy_matrix(hidden, own.at_step(call.outputs[0], step));
    }
    copy_matrix(hidden, own.state_in(call.outputs[1]));
  });
}

// The first input holds the activated gates. Further inputs: the forward pass's last two outputs; the gradients of
// its first two.
// Outputs: the gradients of the inputs' and of the state's share of the gates, and of the first state.
KERNEL(gru_gradient) {
  const GateWeights weights(call, kGateCount, true);
  call.in_parallel(call.inputs[kGates].extent(0), [&](int64_t first, int64_t end) {
    const Recurrence own(call, weights, first, end);
    const ScratchMatrix d_hidden(own.samples, own.units);
    copy_matrix(own.state_in(call.inputs[kOwnInputs + 3]), d_hidden);
    for (int64_t step = own.steps - 1; step >= 0; --step) {
      const auto given = [&](int input) { return own.at_step(call.inputs[input], step); };
      const Matrix gates = given(kGates), old_hidden = given(kOwnInputs);
      const Matrix recalled = given(kOwnInputs + 1), d_outputs = given(kOwnInputs + 2);
      const Matrix d_of_inputs = own.at_step(call.outputs[0], step), d_of_state = own.at_step(call.outputs[1], step);
      for (int64_t sample = 0; sample < own.samples; ++sample) {
        add_row(d_outputs.at(sample), own.units, d_hidden.at(sample));
        if (own.is_masked(sample, step)) {
          fill_with_zeros(d_of_inputs.some_rows(sample, 1));
          fill_with_zeros(d_of_state.some_rows(sample, 1));
        } else {
          retreat(own.units, gates.at(sample), recalled.at(sample), old_hidden.at(sample), d_of_inputs.at(sample),
                  d_of_state.at(sample), d_hidden.at(sample));
        }
      }
      for (int turn = 0; turn < kGateCount; ++turn) {
        const int gate = own.gate_in_turn(turn, kGateCount, step);
        own.from_gate(gate, own.of_gate(d_of_state, gate), d_hidden);
      }
    }
    copy_matrix(d_hidden, own.state_in(call.outputs[2]));
  });
}

}  // namespace hvdtrain::BUILD::layers
