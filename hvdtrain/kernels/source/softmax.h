// These functions compute the softmax of one row.
#pragma once

#include <cmath>

#include "functions.h"
#include "matrix.h"

namespace hvdtrain::BUILD::layers {

struct Exponentials {
  float largest, sum;
};

// Writes exp(logit - largest) for each logit, and returns the largest logit and the sum of what it
// wrote. The sum is NaN if a logit is, or if the largest is infinite.
template <typename T>
inline Exponentials write_exponentials(const T* logits, int64_t size, float* to) {
  Vector highest = splat(-INFINITY), sum = splat(0);
  for_each_vector(size, [&](int64_t i, int64_t n) {
    highest = larger(highest, first_lanes_or(load(logits + i, n), n, -INFINITY));
  });
  const float largest = folded(highest, larger);
  for_each_vector(size, [&](int64_t i, int64_t n) {
    const Vector value = exponential(load(logits + i, n) - largest);
    store(to + i, value, n);
    sum += first_lanes_or(value, n, 0);
  });
  return {largest, total(sum)};
}

inline void scale_row(float* row, int64_t size, float factor) {
  for_each_vector(size, [&](int64_t i, int64_t n) { store(row + i, load(row + i, n) * factor, n); });
}

}  // namespace hvdtrain::BUILD::layers
