// These kernels run an LSTM over whole sequences. A masked step passes the state on.
// See recurrence.h for the first inputs.
#include "recurrence.h"

namespace hvdtrain::BUILD::layers {
namespace {

enum Gate { kInputGate, kForgetGate, kCandidate, kOutputGate, kGateCount };

// Activates the gates in place, and advances the state.
void advance(int64_t units, float* gates, float* hidden, float* carry) {
  for (int gate = 0; gate < kGateCount; ++gate) {
    float* own = gates + gate * units;
    for_each_vector(units, [&](int64_t i, int64_t n) {
      store(own + i, gate == kCandidate ? hyperbolic_tangent(load(own + i, n)) : sigmoid(load(own + i, n)), n);
    });
  }
  for_each_vector(units, [&](int64_t i, int64_t n) {
    const auto gate = [&](Gate which) { return load(gates + which * units + i, n); };
    const Vector new_carry = multiply_add(gate(kForgetGate), load(carry + i, n), gate(kInputGate) * gate(kCandidate));
    store(carry + i, new_carry, n);
    store(hidden + i, gate(kOutputGate) * hyperbolic_tangent(new_carry), n);
  });
}

// Writes the gradients of one sample's gates at one step, and takes `d_carry` back to the earlier carry. It zeroes
// `d_hidden`, since the earlier hidden state acts only through the gates.
void retreat(int64_t units, const float* gates, const float* old_carry, float* d_gates, float* d_hidden,
             float* d_carry) {
  for_each_vector(units, [&](int64_t i, int64_t n) {
    const auto gate = [&](Gate which) { return load(gates + which * units + i, n); };
    const Vector input = gate(kInputGate), forget = gate(kForgetGate);
    const Vector candidate = gate(kCandidate), output = gate(kOutputGate);
    const Vector before = load(old_carry + i, n), d_output = load(d_hidden + i, n);
    const Vector squashed = hyperbolic_tangent(multiply_add(forget, before, input * candidate));
    const Vector d_after = multiply_add(d_output * output, tangent_slope(squashed), load(d_carry + i, n));
    store(d_gates + kInputGate * units + i, d_after * candidate * sigmoid_slope(input), n);
    store(d_gates + kForgetGate * units + i, d_after * before * sigmoid_slope(forget), n);
    store(d_gates + kCandidate * units + i, d_after * input * tangent_slope(candidate), n);
    store(d_gates + kOutputGate * units + i, d_output * squashed * sigmoid_slope(output), n);
    store(d_carry + i, d_after * forget, n);
    store(d_hidden + i, splat(0), n);
  });
}

}  // namespace

// The first input holds the inputs' share of the gates. Further inputs: the first hidden state and carry.
// Outputs: the hidden state after each step; the last hidden state and carry; and for the backward pass the
// activated gates, and the hidden state and the carry before each step.
KERNEL(lstm) {
  const GateWeights weights(call, kGateCount, false);
  require_state(call, kOwnInputs);
  require_state(call, kOwnInputs + 1);
  call.in_parallel(call.inputs[kGates].extent(0), [&](int64_t first, int64_t end) {
    const Recurrence own(call, weights, first, end);
    const ScratchMatrix hidden(own.samples, own.units), carry(own.samples, own.units);
    copy_matrix(own.state_in(call.inputs[kOwnInputs]), hidden);
    copy_matrix(own.state_in(call.inputs[kOwnInputs + 1]), carry);
    for (int64_t step = 0; step < own.steps; ++step) {
      const Matrix of_inputs = own.at_step(call.inputs[kGates], step), gates = own.at_step(call.outputs[3], step);
      copy_matrix(hidden, own.at_step(call.outputs[4], step));
      copy_matrix(carry, own.at_step(call.outputs[5], step));
      for (int turn = 0; turn < kGateCount; ++turn) {
        const int gate = own.gate_in_turn(turn, kGateCount, step);
        own.to_gate(gate, hidden, own.of_gate(of_inputs, gate), own.of_gate(gates, gate));
      }
      for (int64_t sample = 0; sample < own.samples; ++sample)
        if (!own.is_masked(sample, step)) advance(own.units, gates.at(sample), hidden.at(sample), carry.at(sample));
      copy_matrix(hidden, own.at_step(call.outputs[0], step));
    }
    copy_matrix(hidden, own.state_in(call.outputs[1]));
    copy_matrix(carry, own.state_in(call.outputs[2]));
  });
}

// The first input holds the activated gates. Further inputs: the carry before each step; the gradients of the forward
// pass's first three outputs.
// Outputs: the gradients of the gates, and of the first hidden state and carry.
KERNEL(lstm_gradient) {
  const GateWeights weights(call, kGateCount, true);
  call.in_parallel(call.inputs[kGates].extent(0), [&](int64_t first, int64_t end) {
    const Recurrence own(call, weights, first, end);
    const ScratchMatrix d_hidden(own.samples, own.units), d_carry(own.samples, own.units);
    copy_matrix(own.state_in(call.inputs[kOwnInputs + 2]), d_hidden);
    copy_matrix(own.state_in(call.inputs[kOwnInputs + 3]), d_carry);
    for (int64_t step = own.steps - 1; step >= 0; --step) {
      const Matrix gates = own.at_step(call.inputs[kGates], step), d_gates = own.at_step(call.outputs[0], step);
      const Matrix old_carry = own.at_step(call.inputs[kOwnInputs], step);
      const Matrix d_outputs = own.at_step(call.inputs[kOwnInputs + 1], step);
      for (int64_t sample = 0; sample < own.samples; ++sample) {
        add_row(d_outputs.at(sample), own.units, d_hidden.at(sample));
        if (own.is_masked(sample, step))
          fill_with_zeros(d_gates.some_rows(sample, 1));
        else
          retreat(own.units, gates.at(sample), old_carry.at(sample), d_gates.at(sample), d_hidden.at(sample),
                  d_carry.at(sample));
      }
      for (int turn = 0; turn < kGateCount; ++turn) {
        const int gate = own.gate_in_turn(turn, kGateCount, step);
        own.from_gate(gate, own.of_gate(d_gates, gate), d_hidden);
      }
    }
    copy_matrix(d_hidden, own.state_in(call.outputs[1]));
    copy_matrix(d_carry, own.state_in(call.outputs[2]));
  });
}

}  // namespace hvdtrain::BUILD::layers
