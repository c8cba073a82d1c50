// This file multiplies blocks of matrices that are in the cache already, so it packs nothing.
#pragma once

#include <algorithm>

#include "matrix.h"

namespace hvdtrain::BUILD::layers {

// C (rows x columns) = A (rows x depth) B (depth x columns). Rows of B and C are contiguous. A may have any
// strides, so it can be a transpose. The depth counts terms.
struct Product {
  int64_t rows, columns, depth;
  const Term* a;
  int64_t a_row_stride, a_depth_stride;
  const Term* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  bool adds_to_c = false;
};

// A tile is as large as the registers allow, which hold its sums, a row of B and one value of A.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kTileVectors * kLanes;

template <int Rows, int Vectors, bool IsRagged>
inline void multiply_tile(const Product& p, int64_t row, int64_t column) {
  const int64_t in_last = IsRagged ? p.columns - column - (Vectors - 1) * kLanes : kLanes;
  const Term* a = p.a + row * p.a_row_stride;
  const Term* b = p.b + column;
  Vector sums[Rows][Vectors] = {};
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_stride, b += p.b_stride) {
    Vector of_b[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v)
      of_b[v] = IsRagged && v == Vectors - 1 ? load(b + v * kLanes, in_last) : load(b + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vector of_a = splat(a[r * p.a_row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = add_terms(b, of_a, of_b[v], sums[r][v]);
    }
  }
  const int64_t c_stride = p.c_stride;
  const bool adds = p.adds_to_c;
  float* corner = p.c + row * c_stride + column;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* c = corner + r * c_stride + v * kLanes;
      const int64_t count = v == Vectors - 1 ? in_last : kLanes;
      store(c, adds ? sums[r][v] + load(c, count) : sums[r][v], count);
    }
  }
}

template <int Vectors, bool IsRagged>
void multiply_strip(const Product& p, int64_t column) {
  int64_t row = 0;
  for (; row + kTileRows <= p.rows; row += kTileRows) multiply_tile<kTileRows, Vectors, IsRagged>(p, row, column);
  switch (p.rows - row) {
    case 5: return multiply_tile<5, Vectors, IsRagged>(p, row, column);
    case 4: return multiply_tile<4, Vectors, IsRagged>(p, row, column);
    case 3: return multiply_tile<3, Vectors, IsRagged>(p, row, column);
    case 2: return multiply_tile<2, Vectors, IsRagged>(p, row, column);
    case 1: return multiply_tile<1, Vectors, IsRagged>(p, row, column);
  }
}

inline void multiply(const Product& p) {
  int64_t column = 0;
  for (; column + kTileColumns <= p.columns; column += kTileColumns) multiply_strip<kTileVectors, false>(p, column);
  switch ((p.columns - column + kLanes - 1) / kLanes) {
    case 4: return multiply_strip<4, true>(p, column);
    case 3: return multiply_strip<3, true>(p, column);
    case 2: return multiply_strip<2, true>(p, column);
    case 1: return multiply_strip<1, true>(p, column);
  }
}

}  // namespace hvdtrain::BUILD::layers
