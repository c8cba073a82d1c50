// This file defines Value, the type in which activations are stored, and Term, the type that products multiply.
// Weights and sums are floats.
#pragma once

#include <cstring>
#include <type_traits>

#include "vector.h"

namespace hvdtrain::BUILD {

// These return a vector of terms. `terms_along` makes it from `count` values that lie side by side, and
// `terms_across` from the same places in two rows. A float term holds one value, so it needs only the first row.
template <typename T, typename From>
Vector terms_along(const From* from, int64_t count);
template <typename T, typename From>
Vector terms_across(const From* row, const From* next_row, int64_t count);

template <>
inline Vector terms_along<float>(const float* from, int64_t count) {
  return load(from, count);
}
template <>
inline Vector terms_across<float>(const float* row, const float*, int64_t count) {
  return load(row, count);
}
inline Vector add_terms(const float*, Vector a, Vector b, Vector sum) { return multiply_add(a, b, sum); }

#ifndef BFLOAT16

using Value = float;
using Term = float;
constexpr float kTermOfOnes = 1;

#else

struct Value {
  uint16_t bits;

  operator float() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

// A term holds two values that follow each other in a product's sum. One instruction multiplies two such pairs, and
// adds both products to a float.
struct __attribute__((may_alias, packed)) Term {
  uint32_t bits;
};
constexpr Term kTermOfOnes{0x3f803f80};

// The instructions are spelt out, since older compilers have no names for them.
inline Vector add_terms(const Term*, Vector a, Vector b, Vector sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline __m256i narrowed(Vector value) {
  __m256i values;
  asm("vcvtneps2bf16 %1, %0" : "=v"(values) : "v"(value));
  return values;
}
inline __m512i narrowed(Vector first, Vector second) {
  __m512i values;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(values) : "v"(first), "v"(second));
  return values;
}
inline Vector widened(__m256i values) { return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(values), 16); }

inline Vector load(const Value* from) { return widened(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))); }
inline void store(Value* to, Vector value) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrowed(value)); }
inline Vector load(const Value* from, int64_t count) {
  return widened(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}
inline void store(Value* to, Vector value, int64_t count) {
  _mm256_mask_storeu_epi16(to, first_lanes(count), narrowed(value));
}

inline Vector splat(Term term) { return (Vector)_mm512_set1_epi32(term.bits); }
inline Vector load(const Term* from) { return _mm512_loadu_ps(from); }
inline void store(Term* to, Vector terms) { _mm512_storeu_ps(to, terms); }
inline Vector load(const Term* from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
inline void store(Term* to, Vector terms, int64_t count) { _mm512_mask_storeu_ps(to, first_lanes(count), terms); }

template <>
inline Vector terms_along<float>(const Value* from, int64_t count) {
  return load(from, count);
}
template <>
inline Vector terms_along<Term>(const Value* from, int64_t count) {
  return (Vector)_mm512_maskz_loadu_epi16(count >= 2 * kLanes ? ~0u : count > 0 ? (1u << count) - 1 : 0, from);
}
template <>
inline Vector terms_along<Term>(const float* from, int64_t count) {
  return (Vector)narrowed(load(from, count), load(from + kLanes, count - kLanes));
}

// Without a next row, the second value of each term is 0.
template <>
inline Vector terms_across<Term>(const Value* row, const Value* next_row, int64_t count) {
  const __m512i first = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first_lanes(count), row));
  return (Vector)(next_row ? first | (__m512i)load(next_row, count) : first);
}
template <>
inline Vector terms_across<Term>(const float* row, const float* next_row, int64_t count) {
  const __m512i in_turns =
      _mm512_add_epi32(_mm512_set1_epi32(16 << 16),
                       _mm512_mullo_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                                          _mm512_set1_epi32(0x10001)));
  const __m512i both = narrowed(load(row, count), next_row ? load(next_row, count) : splat(0));
  return (Vector)_mm512_permutexvar_epi16(in_turns, both);
}

#endif

constexpr bool kValuesAreFloats = std::is_same_v<Value, float>;
template <typename T>
constexpr int kValuesIn = std::is_same_v<T, float> ? 1 : 2;

template <typename T>
constexpr int64_t terms_in(int64_t values) {
  return (values + kValuesIn<T> - 1) / kValuesIn<T>;
}

}  // namespace hvdtrain::BUILD
