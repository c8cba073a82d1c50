// This file defines views of matrices, scratch matrices, and the copying between them.
#pragma once

#include "packing.h"

namespace hvdtrain::BUILD::layers {

// Returns a stride of an odd number of cache lines, so that a column's entries do not compete for one cache set.
inline int64_t padded_stride(int64_t columns) { return rounded_up(columns, kLineFloats) | kLineFloats; }

template <typename T>
struct MatrixOf {
  T* data;
  int64_t rows, columns;
  int64_t stride;  // This is the distance between the rows as they are stored.
  bool is_transposed = false;

  T* at(int64_t row, int64_t column = 0) const {
    return is_transposed ? data + column * stride + row : data + row * stride + column;
  }
  MatrixOf transposed() const { return {data, columns, rows, stride, !is_transposed}; }
  MatrixOf as_stored() const { return is_transposed ? transposed() : *this; }
  // Returns a view of the block that starts at (row, column), cut off at the matrix's edges.
  MatrixOf block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), std::min(height, rows - row), std::min(width, columns - column), stride, is_transposed};
  }
  MatrixOf some_rows(int64_t first, int64_t count) const { return block(first, 0, count, columns); }
  MatrixOf some_columns(int64_t first, int64_t count) const { return block(0, first, rows, count); }
};

// A scratch matrix owns its memory. Its rows are padded, so whole vectors may be read and written at their ends.
template <typename T>
struct ScratchOf : private Workspace, MatrixOf<T> {
  ScratchOf(int64_t rows, int64_t columns)
      : Workspace(rows * padded_stride(columns)),
        MatrixOf<T>{Workspace::of<T>(0), rows, columns, padded_stride(columns)} {}
};

using Matrix = MatrixOf<float>;
using Terms = MatrixOf<Term>;
using ScratchMatrix = ScratchOf<float>;

// Calls work(first, count) for each vector of a row. The count is a constant in all calls but the last.
template <typename Work>
[[gnu::always_inline, gnu::flatten]] inline void for_each_vector(int64_t size, const Work& work) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) work(first, kLanes);
  if (first < size) work(first, size - first);
}

// Copies `from` into `to`, which must be at least as large. Neither may be transposed.
template <typename From, typename To>
inline void copy_matrix(const MatrixOf<From> from, const MatrixOf<To> to) {
  for (int64_t row = 0; row < from.rows; ++row) {
    const From* source = from.at(row);
    To* target = to.at(row);
    for_each_vector(from.columns, [&](int64_t i, int64_t n) { store(target + i, load(source + i, n), n); });
  }
}

// Returns a matrix as the terms of a product's left operand, stored row by row. They are copied into `room` unless
// the matrix is already stored like that.
template <typename From>
inline Terms as_left(const MatrixOf<From> from, const ScratchOf<Term>& room) {
  constexpr int kValues = kValuesIn<Term>;
  const int64_t terms = terms_in<Term>(from.columns);
  if (from.is_transposed) {
    transpose_left(from.data, from.stride, from.rows, from.columns, room.data, room.stride);
  } else if (std::is_same_v<From, Value> && from.columns % kValues == 0 && from.stride % kValues == 0) {
    return {reinterpret_cast<Term*>(from.data), from.rows, terms, from.stride / kValues};
  } else {
    for (int64_t row = 0; row < from.rows; ++row)
      for (int64_t at = 0; at < from.columns; at += kLanes * kValues)
        store(room.at(row, at / kValues), terms_along<Term>(from.at(row, at), from.columns - at));
  }
  return room.block(0, 0, from.rows, terms);
}

// Copies a matrix into `room` as the terms of a product's right operand, and returns them.
template <typename From>
inline Terms as_right(const MatrixOf<From> from, const ScratchOf<Term>& room) {
  if (from.is_transposed) {
    transpose_right(from.data, from.stride, from.rows, from.columns, room.data, room.stride);
  } else {
    for (int64_t row = 0; row < from.rows; row += kValuesIn<Term>) {
      const From* first = from.at(row);
      const bool has_next = row + 1 < from.rows;
      Term* to = room.at(row / kValuesIn<Term>);
      for_each_vector(from.columns, [&](int64_t i, int64_t n) {
        store(to + i, terms_across<Term>(first + i, has_next ? first + from.stride + i : nullptr, n));
      });
    }
  }
  return room.block(0, 0, terms_in<Term>(from.rows), from.columns);
}

template <typename T>
inline void fill_with_zeros(const MatrixOf<T>& matrix) {
  for (int64_t row = 0; row < matrix.rows; ++row) std::fill_n(matrix.at(row), matrix.columns, T{});
}

}  // namespace hvdtrain::BUILD::layers
