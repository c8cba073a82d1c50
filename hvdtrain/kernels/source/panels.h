// This file computes tiles of matrix products in registers. The right operand is packed into panels, each of
// which is a few vectors wide and stored row after row.
#pragma once

#include <type_traits>

#include "lookahead.h"

namespace hvdtrain::BUILD {

constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanelColumns = kPanelVectors * kLanes;

// Returns the most rows that a tile of this width may have. Its sums, a row of the panel and one value of the
// left operand must fit into the registers.
constexpr int most_rows(int vectors) { return std::min(12, (kLanes == 16 ? 24 : 12) / vectors); }

// Calls work(value) with the value as a constant, so that loops over it unroll into registers.
template <int Most, typename Work>
inline void as_constant(int64_t value, const Work& work) {
  if (value == Most) return work(std::integral_constant<int, Most>());
  if constexpr (Most > 1) as_constant<Most - 1>(value, work);
}

// Calls work(first row, rows, vectors) for tiles of nearly equal height that cover one panel of the result.
template <typename Work>
inline void for_each_tile(int64_t rows, int64_t columns, const Work& work) {
  as_constant<kPanelVectors>(pieces_in(columns, kLanes), [&](auto vectors) {
    constexpr int kMost = most_rows(decltype(vectors)::value);
    for (int64_t row = 0; row < rows;) {
      const int64_t left = rows - row, height = left >= 2 * kMost ? kMost : left > kMost ? (left + 1) / 2 : left;
      as_constant<kMost>(height, [&](auto constant_height) { work(row, constant_height, vectors); });
      row += height;
    }
  });
}

template <int Rows, int Vectors>
struct Tile {
  Vector sums[Rows][Vectors];

  INLINED Tile() {
    each([&](int, int, Vector& sum) INLINED { sum = splat(0); });
  }

  template <typename Visit>
  INLINED void each(const Visit& visit) {
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int vector = 0; vector < Vectors; ++vector) visit(row, vector * kLanes, sums[row][vector]);
    }
  }

  // Calls visit(sum, address, lanes) for each vector. Each call of next_row() returns the address of the next
  // row.
  template <typename NextRow, typename Visit>
  INLINED void each_at(NextRow next_row, const Lanes& in_last, const Visit& visit) {
    UNROLLED for (int row = 0; row < Rows; ++row) {
      auto* start = next_row();
      UNROLLED for (int vector = 0; vector < Vectors; ++vector)
        visit(sums[row][vector], start + vector * kLanes, vector + 1 < Vectors ? Lanes(kLanes) : in_last);
    }
  }

  // Adds the products of left(row), a term of the left operand, with one row of the panel. It then moves `panel`
  // on to its next row.
  template <typename Left, typename T>
  INLINED void add_products(const Left& left, const T*& panel) {
    Vector right[Vectors];
    UNROLLED for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(panel + vector * kLanes);
    panel += Vectors * kLanes;
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const Vector value = splat(left(row));
      UNROLLED for (int vector = 0; vector < Vectors; ++vector)
        sums[row][vector] = add_terms(panel, value, right[vector], sums[row][vector]);
    }
  }
};

// Returns a function for `each_at` that gives the addresses of rows that are `stride` apart, one for each call.
template <typename T>
INLINED inline auto rows_from(T* first, int64_t stride) {
  return [=]() mutable INLINED {
    T* row = first;
    step_by(first, stride);
    return row;
  };
}

inline Lanes last_lanes_of(int64_t columns) { return Lanes((columns - 1) % kLanes + 1); }
inline int64_t tiles_in(int64_t rows, int64_t columns) {
  return pieces_in(rows, most_rows(std::min<int64_t>(kPanelVectors, pieces_in(columns, kLanes))));
}

// This struct describes result (rows x columns) = transpose(left (depth x rows)) * panel (depth x columns). The
// operands are terms of type T, which the depth counts.
template <typename T>
struct TransposedProduct {
  int64_t rows, columns, depth;
  const T* left;
  int64_t left_stride;
  const T* panel;
  float* result;
  int64_t result_stride;
  bool adds;

  int64_t steps() const { return tiles_in(rows, columns) * pieces_in(depth, Lookahead::kDepthPerStep); }
};

template <typename T>
void multiply_transposed(const TransposedProduct<T>& product, Lookahead& lookahead);

}  // namespace hvdtrain::BUILD
