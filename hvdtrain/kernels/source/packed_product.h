// This file multiplies a matrix by another that is packed into panels, in the order in which the product reads it.
#pragma once

#include "matrix.h"
#include "panels.h"

namespace hvdtrain::BUILD::layers {

constexpr int kPanelTileRows = most_rows(kPanelVectors);

inline int64_t packed_size(int64_t rows, int64_t columns) { return rows * rounded_up(columns, kPanelColumns); }

// Packs a right operand into panels. The panel that starts at a column lies at `panels + column * terms`.
template <typename From>
inline void pack_panels(const MatrixOf<From>& from, Term* panels) {
  // Packing a few rows at a time reads memory in order. A transposed matrix is read in order anyway.
  const int64_t height = from.is_transposed ? from.rows : 8, terms = terms_in<Term>(from.rows);
  const auto pack = from.is_transposed ? pack_transposed_panel<From, Term> : pack_panel<From, Term>;
  for (int64_t row = 0; row < from.rows; row += height) {
    for (int64_t column = 0; column < from.columns; column += kPanelColumns) {
      const auto part = from.block(row, column, height, kPanelColumns);
      pack(part.data, part.stride, part.rows, part.columns,
           panels + column * terms + terms_in<Term>(row) * rounded_up(part.columns, kLanes));
    }
  }
}

// Computes result = start + left * panel for one tile. The matrices are already cut to that tile.
template <int Rows, int Vectors, typename Result>
__attribute__((noinline)) void multiply_panel_tile(const Terms& left, const Term* panel, const Matrix& start,
                                                   const MatrixOf<Result>& result, Lookahead& lookahead) {
  const Term* values = left.data;
  const int64_t stride = left.stride, steps = left.columns / Lookahead::kDepthPerStep;
  Tile<Rows, Vectors> tile;
  const auto add_some = [&](int64_t count) INLINED {
#pragma GCC unroll 4
    for (int64_t k = 0; k < count; ++k, ++values)
      tile.add_products([&](int row) INLINED { return values[row * stride]; }, panel);
  };
  for (int64_t step = 0; step < steps; ++step) {
    if (step < Rows)
      for (int at = 0; at < Vectors * kLanes; at += kLineFloats) prefetch(result.data, step * result.stride + at);
    lookahead.step();
    add_some(Lookahead::kDepthPerStep);
  }
  add_some(left.columns % Lookahead::kDepthPerStep);

  const Lanes in_last = last_lanes_of(result.columns);
  if (start.data)
    tile.each_at(rows_from(start.data, start.stride), in_last,
                 [](Vector& sum, float* at, Lanes lanes) INLINED { sum += lanes.load(at); });
  tile.each_at(rows_from(result.data, result.stride), in_last,
               [](Vector& sum, Result* at, Lanes lanes) INLINED { lanes.store(at, sum); });
}

// Computes result = start + left * panels, and meanwhile brings `next` into the cache. `start` may have no data, or a
// stride of 0 to repeat one row. Of the matrices only `next` may be transposed; packing undoes other transposes.
template <typename Result, typename Next>
inline void multiply_panels(const Terms& left, const Term* panels, const Matrix& start, const MatrixOf<Result>& result,
                            const MatrixOf<Next>& next) {
  Lookahead lookahead;
  lookahead.add(next.data, 0, next.as_stored().columns, next.as_stored().rows, next.stride);
  lookahead.spread_over(pieces_in(left.rows, kPanelTileRows) * pieces_in(result.columns, kPanelColumns) *
                        (left.columns / Lookahead::kDepthPerStep));
  for (int64_t row = 0; row < left.rows; row += kPanelTileRows) {
    const Terms of_left = left.some_rows(row, kPanelTileRows);
    for (int64_t column = 0; column < result.columns; column += kPanelColumns) {
      const auto of_result = result.block(row, column, kPanelTileRows, kPanelColumns);
      const Matrix of_start = start.data ? start.block(row, column, kPanelTileRows, kPanelColumns) : start;
      as_constant<kPanelTileRows>(of_left.rows, [&](auto rows) {
        as_constant<kPanelVectors>(pieces_in(of_result.columns, kLanes), [&](auto vectors) {
          multiply_panel_tile<decltype(rows)::value, decltype(vectors)::value>(
              of_left, panels + column * left.columns, of_start, of_result, lookahead);
        });
      });
    }
  }
}

}  // namespace hvdtrain::BUILD::layers
