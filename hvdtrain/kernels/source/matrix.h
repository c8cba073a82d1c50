// Views of matrices, room for copies of them, and copying.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "vector.h"

namespace hvdtrain::layers {

constexpr int64_t kLineFloats = 16;  // Of a cache line.

inline int64_t rounded_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }
// An odd number of cache lines, so that the rows of a column do not compete for one set of the cache.
inline int64_t padded_stride(int64_t columns) { return rounded_up(columns, kLineFloats) | kLineFloats; }

struct Matrix {
  float* data;
  int64_t rows, columns;
  int64_t stride;  // Between the rows as they are stored.
  bool is_transposed = false;

  float* at(int64_t row, int64_t column = 0) const {
    return is_transposed ? data + column * stride + row : data + row * stride + column;
  }
  Matrix transposed() const { return {data, columns, rows, stride, !is_transposed}; }
  Matrix as_stored() const { return is_transposed ? transposed() : *this; }
  // It ends where the matrix does, if that is sooner.
  Matrix block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), std::min(height, rows - row), std::min(width, columns - column), stride, is_transposed};
  }
  Matrix some_rows(int64_t first, int64_t count) const { return block(first, 0, count, columns); }
  Matrix some_columns(int64_t first, int64_t count) const { return block(0, first, rows, count); }
};

// Floats that start on a cache line and hold anything.
class Scratch {
 public:
  explicit Scratch(int64_t size) : memory_(new float[size + kLineFloats]) {}
  float* data() const { return reinterpret_cast<float*>(rounded_up(reinterpret_cast<int64_t>(memory_.get()), 64)); }

 private:
  std::unique_ptr<float[]> memory_;
};

// Whole vectors may be read and written at the end of each row.
struct ScratchMatrix : private Scratch, Matrix {
  using Matrix::data;
  ScratchMatrix(int64_t rows, int64_t columns)
      : Scratch(rows * padded_stride(columns)), Matrix{Scratch::data(), rows, columns, padded_stride(columns)} {}
};

// Calls work(first, count) for each vector of a row. The count is a constant in all calls but the last.
template <typename Work>
[[gnu::always_inline, gnu::flatten]] inline void for_each_vector(int64_t size, const Work& work) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) work(first, kLanes);
  if (first < size) work(first, size - first);
}

#ifdef __AVX512F__
inline void interleave(Vector a, Vector b, Vector& low, Vector& high) {
  low = _mm512_permutex2var_ps(a, _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23), b);
  high = _mm512_permutex2var_ps(a, _mm512_setr_epi32(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31), b);
}
#else
inline void interleave(Vector a, Vector b, Vector& low, Vector& high) {
  const Vector even_pairs = _mm256_unpacklo_ps(a, b), odd_pairs = _mm256_unpackhi_ps(a, b);
  low = _mm256_permute2f128_ps(even_pairs, odd_pairs, 0x20);
  high = _mm256_permute2f128_ps(even_pairs, odd_pairs, 0x31);
}
#endif

// Of at most kLanes rows and columns. Each round of interleaving rotates the bits of (row, column) by one.
[[gnu::always_inline]] inline void transpose_square(const float* from, int64_t from_stride, int64_t rows,
                                                    int64_t columns, float* to, int64_t to_stride) {
  Vector square[kLanes], mixed[kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) square[row] = row < rows ? load(from + row * from_stride, columns) : splat(0);
#pragma GCC unroll 4
  for (int round = 0; round < (kLanes == 16 ? 4 : 3); ++round) {
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row)
      interleave(square[row], square[row + kLanes / 2], mixed[2 * row], mixed[2 * row + 1]);
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) square[row] = mixed[row];
  }
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row)
    if (row < columns) store(to + row * to_stride, square[row], rows);
}

// `to` is not transposed, and has at least the size of `from`.
inline void copy_matrix(const Matrix from, const Matrix to) {
  if (!from.is_transposed) {
    for (int64_t row = 0; row < from.rows; ++row) {
      const float* source = from.at(row);
      float* target = to.at(row);
      for_each_vector(from.columns, [&](int64_t i, int64_t n) { store(target + i, load(source + i, n), n); });
    }
    return;
  }
  for (int64_t column = 0; column < from.columns; column += kLanes) {
    for (int64_t row = 0; row < from.rows; row += kLanes) {
      const Matrix square = from.block(row, column, kLanes, kLanes);
      if (square.rows == kLanes && square.columns == kLanes)
        transpose_square(square.data, from.stride, kLanes, kLanes, to.at(row, column), to.stride);
      else
        transpose_square(square.data, from.stride, square.columns, square.rows, to.at(row, column), to.stride);
    }
  }
}

inline void fill_with_zeros(const Matrix& matrix) {
  for (int64_t row = 0; row < matrix.rows; ++row) std::fill_n(matrix.at(row), matrix.columns, 0.0f);
}

}  // namespace hvdtrain::layers
