// These kernels normalise over the last axis. Their integer says whether the mean is removed, which RMS
// normalisation does not do.
#include <cmath>

#include "functions.h"
#include "kernel.h"
#include "matrix.h"

namespace hvdtrain::BUILD::layers {
namespace {

struct Moments {
  float mean = 0, inverse_deviation;

  Moments(const Call& call, const Value* row, int64_t width) {
    Vector sum = splat(0), squares = splat(0);
    if (call.integers[0]) {
      for_each_vector(width, [&](int64_t i, int64_t n) { sum += load(row + i, n); });
      mean = total(sum) / width;
    }
    for_each_vector(width, [&](int64_t i, int64_t n) {
      const Vector centred = first_lanes_or(load(row + i, n) - mean, n, 0);
      squares = multiply_add(centred, centred, squares);
    });
    inverse_deviation = 1 / std::sqrt(total(squares) / width + call.reals[0]);
  }
  Vector normalised(Vector x) const { return (x - mean) * inverse_deviation; }
};

int64_t width_of(const Call& call) {
  const int64_t width = call.inputs[0].extent(-1);
  require(width > 0 && call.inputs[1].size == width, "A normalisation's input does not have its weights' width.");
  return width;
}

}  // namespace

// Inputs: x, gamma, beta. Real: epsilon.
KERNEL(layer_norm) {
  const int64_t width = width_of(call);
  const float *gamma = call.inputs[1].floats(), *beta = call.inputs[2].floats();
  call.in_parallel(call.inputs[0].size / width, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      const Value* x = call.inputs[0].as<Value>() + row * width;
      Value* y = call.outputs[0].as<Value>() + row * width;
      const Moments moments(call, x, width);
      for_each_vector(width, [&](int64_t i, int64_t n) {
        store(y + i, multiply_add(moments.normalised(load(x + i, n)), load(gamma + i, n), load(beta + i, n)), n);
      });
    }
  });
}

// Inputs: x, gamma, the output's gradient. Outputs: the gradients of x, gamma and beta.
KERNEL(layer_norm_gradient) {
  const int64_t width = width_of(call), rows = call.inputs[0].size / width, pieces = call.threads;
  const float* gamma = call.inputs[1].floats();
  const ScratchMatrix partial_sums(2 * pieces, width);
  fill_with_zeros(partial_sums);
  call.in_parallel(pieces, [&](int64_t piece, int64_t) {
    float *d_gamma = partial_sums.at(2 * piece), *d_beta = partial_sums.at(2 * piece + 1);
    for (int64_t row = rows * piece / pieces; row < rows * (piece + 1) / pieces; ++row) {
      const Value *x = call.inputs[0].as<Value>() + row * width, *d_y = call.inputs[2].as<Value>() + row * width;
      Value* d_x = call.outputs[0].as<Value>() + row * width;
      const Moments moments(call, x, width);
      Vector sum = splat(0), products = splat(0);
      for_each_vector(width, [&](int64_t i, int64_t n) {
        const Vector normalised = moments.normalised(load(x + i, n)), given = load(d_y + i, n);
        const Vector d_normalised = given * load(gamma + i, n);
        sum += d_normalised;
        products += first_lanes_or(d_normalised * normalised, n, 0);
        store(d_gamma + i, multiply_add(given, normalised, load(d_gamma + i, n)), n);
        store(d_beta + i, given + load(d_beta + i, n), n);
      });
      const float shift = call.integers[0] ? total(sum) / width : 0, stretch = total(products) / width;
      for_each_vector(width, [&](int64_t i, int64_t n) {
        const Vector through_moments = moments.normalised(load(x + i, n)) * stretch + shift;
        store(d_x + i, (load(d_y + i, n) * load(gamma + i, n) - through_moments) * moments.inverse_deviation, n);
      });
    }
  });
  for (int weight = 0; weight < 2; ++weight) {
    for_each_vector(width, [&](int64_t i, int64_t n) {
      Vector sum = splat(0);
      for (int64_t piece = 0; piece < pieces; ++piece) sum += load(partial_sums.at(2 * piece + weight, i), n);
      store(call.outputs[1 + weight].floats() + i, sum, n);
    });
  }
}

}  // namespace hvdtrain::BUILD::layers
