// Matrix products in registers. The right operand is packed into panels: a few vectors wide, row after row.
#pragma once

#include <type_traits>

#include "pieces.h"

namespace hvdtrain {

constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanelColumns = kPanelVectors * kLanes;

// The sums, a row of the panel and one value of the left operand must fit into the registers.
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

// Brings what is needed next into the cache bit by bit, so that the waiting hides behind the arithmetic.
class Lookahead {
 public:
  // `depth` is that of all the tiles together over which the fetching is spread.
  Lookahead(const float* base, int64_t offset, int64_t floats, int64_t depth)
      : address_(reinterpret_cast<intptr_t>(base) + 4 * offset),
        step_(std::min<int64_t>(64, pieces_in(8 * floats, std::max<int64_t>(depth, 1)))) {}

  INLINED void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address_), 0, 2);
    address_ += step_;
  }

 private:
  intptr_t address_, step_;
};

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

  // left(row, k) is a value of the left operand. The panel moves past the rows that were used.
  template <typename Left, typename... Lookaheads>
  INLINED void add_products(const Left& left, Range depth, const float*& panel, Lookaheads&... lookaheads) {
    int64_t k = depth.first;
    for (; k + 2 <= depth.end; k += 2) {
      (lookaheads.advance(), ...);
      add_product(left, k, panel);
      add_product(left, k + 1, panel);
    }
    if (k < depth.end) add_product(left, k, panel);
  }

 private:
  template <typename Left>
  INLINED void add_product(const Left& left, int64_t k, const float*& panel) {
    Vector right[Vectors];
    UNROLLED for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(panel + vector * kLanes);
    panel += Vectors * kLanes;
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const Vector value = splat(left(row, k));
      UNROLLED for (int vector = 0; vector < Vectors; ++vector)
        sums[row][vector] = multiply_add(value, right[vector], sums[row][vector]);
    }
  }
};

// result (rows x columns) = transpose(left (depth x rows)) panel (depth x columns)
struct TransposedProduct {
  int64_t rows, columns, depth;
  const float* left;
  int64_t left_stride;
  const float* panel;
  float* result;
  int64_t result_stride;
  bool adds;
};

void multiply_transposed(const TransposedProduct& product, Lookahead& one, Lookahead& other);

// Both fill `rows` rows of a panel, with zeros beyond the columns. The second reads (columns x rows).
void pack_panel(const float* from, int64_t stride, int64_t rows, int64_t columns, float* panel);
void pack_transposed_panel(const float* from, int64_t stride, int64_t rows, int64_t columns, float* panel);

}  // namespace hvdtrain
