// This file defines Vector, the widest vector of floats in the instruction set that is compiled for.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "kernel.h"

namespace hvdtrain::BUILD {

#ifdef __AVX512F__

using Vector = __m512;
constexpr int kLanes = 16;

inline __mmask16 first_lanes(int64_t count) { return count >= kLanes ? 0xffff : count > 0 ? (1 << count) - 1 : 0; }
inline Vector splat(float value) { return _mm512_set1_ps(value); }
inline Vector load(const float* from) { return _mm512_loadu_ps(from); }
inline void store(float* to, Vector value) { _mm512_storeu_ps(to, value); }
// These two overloads touch only the first `count` floats. Lanes beyond them load as zeros.
inline Vector load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
inline void store(float* to, Vector value, int64_t count) { _mm512_mask_storeu_ps(to, first_lanes(count), value); }
inline Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
inline Vector square_root(Vector value) { return _mm512_sqrt_ps(value); }

#else

using Vector = __m256;
constexpr int kLanes = 8;

inline __m256i first_lanes(int64_t count) {
  const int lanes = count >= kLanes ? kLanes : count > 0 ? count : 0;
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vector splat(float value) { return _mm256_set1_ps(value); }
inline Vector load(const float* from) { return _mm256_loadu_ps(from); }
inline void store(float* to, Vector value) { _mm256_storeu_ps(to, value); }
inline Vector load(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}
inline void store(float* to, Vector value, int64_t count) {
  count >= kLanes ? store(to, value) : _mm256_maskstore_ps(to, first_lanes(count), value);
}
inline Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
inline Vector square_root(Vector value) { return _mm256_sqrt_ps(value); }

#endif

inline float sum_of_lanes(Vector value) {
  for (int width = kLanes / 2; width > 0; width /= 2)
    for (int lane = 0; lane < width; ++lane) value[lane] += value[lane + width];
  return value[0];
}

}  // namespace hvdtrain::BUILD
