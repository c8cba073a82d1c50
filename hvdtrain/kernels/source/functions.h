// These elementary functions of vectors are good to a few units in the last place. They map NaN to NaN.
#pragma once

#include "vector.h"

namespace hvdtrain::BUILD::layers {

using Integers = int32_t __attribute__((vector_size(sizeof(Vector))));

inline Vector at_most(Vector value, float limit) { return splat(limit) < value ? splat(limit) : value; }
inline Vector at_least(Vector value, float limit) { return splat(limit) > value ? splat(limit) : value; }
inline Vector magnitude(Vector value) { return (Vector)((Integers)value & 0x7fffffff); }

// Returns the value of a polynomial at x. The highest power's coefficient comes first.
template <typename... Floats>
inline Vector polynomial(Vector x, float highest, Floats... others) {
  Vector sum = splat(highest);
  ((sum = multiply_add(sum, x, splat(others))), ...);
  return sum;
}

// This struct splits exp(x) into power * (1 + excess). The power of two is 0 where the result would be
// denormal.
struct Exponential {
  Vector power, excess;

  explicit Exponential(Vector x) {
    // Adding this to x / ln 2 rounds it to an integer, and leaves the exponent of `power` in the lowest bits.
    constexpr float kRounder = 12582912 + 127;
    x = at_least(at_most(x, 88), -88);
    const Vector shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
    const Vector twos = shifted - kRounder;
    const Vector rest = multiply_add(twos, splat(2.12194440e-4f), multiply_add(twos, splat(-0.693359375f), x));
    power = (Vector)((Integers)shifted << 23);
    const Vector series = polynomial(rest, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2);
    excess = multiply_add(series, rest * rest, rest);
  }
};

// Returns exp(x), or exp(88) if x is larger than 88.
inline Vector exponential(Vector x) {
  const Exponential parts(x);
  return multiply_add(parts.power, parts.excess, parts.power);
}

inline Vector sigmoid(Vector x) { return 1.0f / (1.0f + exponential(-x)); }

inline Vector hyperbolic_tangent(Vector x) {
  const Exponential parts(at_most(x + x, 40));
  const Vector less_one = multiply_add(parts.power, parts.excess, parts.power - 1.0f);
  return less_one / (less_one + 2.0f);
}

// This struct holds the standard normal density and cumulative probability at x.
struct Normal {
  Vector density, cumulative;

  explicit Normal(Vector x) {
    const Vector bell = exponential(x * x * -0.5f);
    const Vector t = 1.0f / multiply_add(magnitude(x), splat(0.3f), splat(1));
    // The polynomial is fitted to tail / (bell * t), for all x at which the bell is above 0.
    const Vector fit = polynomial(t, 0.0360400784f, -0.158730029f, 0.208994024f, -0.0561240035f, 0.129858833f,
                                  0.09951823f, 0.120817692f, 0.119625112f);
    const Vector tail = bell * t * fit;
    density = bell * 0.398942280f;
    cumulative = x < 0 ? tail : 1.0f - tail;
  }
};

inline Vector lane_numbers() {
  Vector numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

inline Vector first_lanes_or(Vector value, int64_t count, float other) {
  return count >= kLanes ? value : lane_numbers() < static_cast<float>(count) ? value : splat(other);
}

// Folds the lanes into one in a fixed order, without leaving the registers.
template <typename Combine>
inline float folded(Vector value, const Combine& combine) {
#ifdef __AVX512F__
  value = combine(value, _mm512_shuffle_f32x4(value, value, 0x4e));
  value = combine(value, _mm512_shuffle_f32x4(value, value, 0xb1));
  value = combine(value, _mm512_permute_ps(value, 0x4e));
  return combine(value, _mm512_permute_ps(value, 0xb1))[0];
#else
  value = combine(value, _mm256_permute2f128_ps(value, value, 1));
  value = combine(value, _mm256_permute_ps(value, 0x4e));
  return combine(value, _mm256_permute_ps(value, 0xb1))[0];
#endif
}

inline Vector larger(Vector a, Vector b) { return a > b ? a : b; }
inline float total(Vector value) { return folded(value, [](Vector a, Vector b) { return a + b; }); }

}  // namespace hvdtrain::BUILD::layers
