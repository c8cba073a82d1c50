// These kernels run Keras's Adam on the blocks that this rank owns. The update takes one pass over the memory.
#include <cstring>

#include "blocks.h"

namespace hvdtrain::BUILD {
namespace {

// This struct is one weight's entry in the table of gradients.
struct Gradient {
  const float* values;
  // The other fields describe a gradient that comes as rows. The rows' numbers are distinct and ascending.
  int64_t width;  // This is the length of a row, or 0 if the gradient is dense.
  int64_t rows;
  const int64_t* numbers;
  // If it is not null, this holds for each row the sum of the squared gradients of its lookups. Adam then uses
  // that in place of the square of their sum.
  const float* squares;

  // Fills and returns `dense` with one block of the dense form of `from`, which is `values` or `squares`.
  const float* spread(const float* from, const Block& block, float* dense) const {
    std::memset(dense, 0, 4 * kBlock);
    const int64_t end = block.start + block.count;
    for (int64_t row = std::lower_bound(numbers, numbers + rows, block.start / width) - numbers;
         row < rows && numbers[row] * width < end; ++row) {
      const int64_t row_start = numbers[row] * width;
      const int64_t first = std::max(row_start, block.start), last = std::min(row_start + width, end);
      std::memcpy(dense + first - block.start, from + row * width + first - row_start, 4 * (last - first));
    }
    return dense;
  }
};

struct ForWeight {
  float factor;  // The weight's gradient is multiplied by this.
  float decay;   // Weight decay takes this fraction off the weight in this step.
};

struct ForStep {
  float alpha, one_minus_beta_1, one_minus_beta_2, epsilon, largest_value;
};

__attribute__((noinline)) void update(const ForStep step, const ForWeight weight, const float* gradients,
                                      const float* squares, float* w, float* m, float* v, int64_t count) {
  const Vector limit = splat(step.largest_value);
  for (int64_t i = 0; i < count; i += kLanes) {
    // The variables are padded with zeros to whole blocks, so only the gradient needs a masked load.
    Vector gradient = load(gradients + i, count - i) * weight.factor;
    gradient = gradient > limit ? limit : gradient < -limit ? -limit : gradient;
    const Vector square = squares ? load(squares + i) * weight.factor * weight.factor : gradient * gradient;
    Vector momentum = load(m + i), velocity = load(v + i), value = load(w + i);
    momentum = multiply_add(gradient - momentum, splat(step.one_minus_beta_1), momentum);
    velocity = multiply_add(square - velocity, splat(step.one_minus_beta_2), velocity);
    value = multiply_add(value, splat(-weight.decay), value);
    store(m + i, momentum);
    store(v + i, velocity);
    store(w + i, value - momentum * step.alpha / (square_root(velocity) + step.epsilon), count - i);
  }
}

// Returns the sum of the squares of the values times `factor`. It adds in sixteen lanes on any processor, since
// all hosts must clip alike.
__attribute__((noinline)) float sum_of_squares(const float* values, int64_t count, float factor) {
  constexpr int kVectors = 16 / kLanes;
  Vector sums[kVectors] = {};
  for (int64_t i = 0; i < count; i += 16) {
    for (int v = 0; v < kVectors; ++v) {
      const Vector value = load(values + i + v * kLanes, count - i - v * kLanes) * factor;
      sums[v] = multiply_add(value, value, sums[v]);
    }
  }
  float total = 0;
  for (int lane = 0; lane < 16; ++lane) total += sums[lane / kLanes][lane % kLanes];
  return total;
}

}  // namespace

// Writes the sum of squares of each block of a dense gradient that this rank owns.
// Inputs: the blocks, the gradients, their factor, and the address of a float for each block.
KERNEL(squares_of_blocks) {
  const Gradient* gradients = call.inputs[3].as<Gradient>();
  const float factor = call.inputs[4].floats()[0];
  float* squares = at_address<float>(call.inputs[5], 0);
  Blocks(call).for_each_own(call, [&](const Block& block) {
    const Gradient& gradient = gradients[block.array];
    if (gradient.width) return;
    const TinyValues since_they_are_slow(TinyValues::kFlushed);
    squares[block.number] = sum_of_squares(gradient.values + block.start, block.count, factor);
  });
}

// Inputs: the blocks, the gradients, the numbers for each weight and for the step, and the addresses of the
// weights, the momenta and the velocities.
KERNEL(adam_on_blocks) {
  const Gradient* gradients = call.inputs[3].as<Gradient>();
  const ForWeight* weights = call.inputs[4].as<ForWeight>();
  const ForStep step = *call.inputs[5].as<ForStep>();
  Blocks(call).for_each_own(call, [&](const Block& block) {
    const Gradient& gradient = gradients[block.array];
    alignas(64) float dense[kBlock], dense_squares[kBlock];
    const float* values =
        gradient.width ? gradient.spread(gradient.values, block, dense) : gradient.values + block.start;
    const float* squares = gradient.squares ? gradient.spread(gradient.squares, block, dense_squares) : nullptr;
    auto part = [&](int index) { return at_address<float>(call.inputs[6], index) + block.number * kBlock; };
    const TinyValues since_they_are_slow(TinyValues::kFlushed);
    update(step, weights[block.array], values, squares, part(0), part(1), part(2), block.count);
  });
}

}  // namespace hvdtrain::BUILD
