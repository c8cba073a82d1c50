// These kernels compute GELU and SiLU. Each gives values and slopes, so the backward pass only multiplies.
#include "functions.h"
#include "kernel.h"
#include "matrix.h"

namespace hvdtrain::BUILD::layers {
namespace {

// Each activation is x times a gate. This struct holds the gate's value and its derivative at x.
struct Gate {
  Vector value, slope;
};

template <typename GateOf>
void activate(const Call& call, const GateOf& gate_of) {
  const int64_t size = call.inputs[0].size;
  call.in_parallel((size + kLanes - 1) / kLanes, [&](int64_t first, int64_t end) {
    const Value* inputs = call.inputs[0].as<Value>() + first * kLanes;
    Value* values = call.outputs[0].as<Value>() + first * kLanes;
    Value* slopes = call.outputs[1].as<Value>() + first * kLanes;
    for_each_vector(std::min(end * kLanes, size) - first * kLanes, [&](int64_t i, int64_t n) {
      const Vector x = load(inputs + i, n);
      const Gate gate = gate_of(x);
      store(values + i, x * gate.value, n);
      store(slopes + i, multiply_add(x, gate.slope, gate.value), n);
    });
  });
}

}  // namespace

KERNEL(gelu) {
  activate(call, [](Vector x) {
    const Normal normal(x);
    return Gate{normal.cumulative, normal.density};
  });
}

KERNEL(approximate_gelu) {
  activate(call, [](Vector x) {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // (1 + tanh y) / 2 is sigmoid(2 y).
    const Vector value = sigmoid(x * polynomial(x * x, kCubic, kLinear));
    return Gate{value, value * (1.0f - value) * polynomial(x * x, 3 * kCubic, kLinear)};
  });
}

KERNEL(silu) {
  activate(call, [](Vector x) {
    const Vector value = sigmoid(x);
    return Gate{value, value * (1.0f - value)};
  });
}

}  // namespace hvdtrain::BUILD::layers
