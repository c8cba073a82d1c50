// Views of matrices, room for copies of them, and copying.
#pragma once

#include "panels.h"

namespace hvdtrain::layers {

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

// Whole vectors may be read and written at the end of each row.
struct ScratchMatrix : private Workspace, Matrix {
  ScratchMatrix(int64_t rows, int64_t columns)
      : Workspace(rows * padded_stride(columns)), Matrix{Workspace::of(0), rows, columns, padded_stride(columns)} {}
};

// Calls work(first, count) for each vector of a row. The count is a constant in all calls but the last.
template <typename Work>
[[gnu::always_inline, gnu::flatten]] inline void for_each_vector(int64_t size, const Work& work) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) work(first, kLanes);
  if (first < size) work(first, size - first);
}

// `to` is not transposed, and has at least the size of `from`. For a transpose it must be a ScratchMatrix.
inline void copy_matrix(const Matrix from, const Matrix to) {
  if (from.is_transposed) return transpose(from.data, from.stride, from.rows, from.columns, to.data, to.stride);
  for (int64_t row = 0; row < from.rows; ++row) {
    const float* source = from.at(row);
    float* target = to.at(row);
    for_each_vector(from.columns, [&](int64_t i, int64_t n) { store(target + i, load(source + i, n), n); });
  }
}

inline void fill_with_zeros(const Matrix& matrix) {
  for (int64_t row = 0; row < matrix.rows; ++row) std::fill_n(matrix.at(row), matrix.columns, 0.0f);
}

}  // namespace hvdtrain::layers
