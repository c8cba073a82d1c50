#include "panels.h"

namespace hvdtrain {
namespace {

typedef int32_t Lanes __attribute__((vector_size(sizeof(Vector))));

// Each round interleaves the upper half of the rows with the lower half.
INLINED inline void transpose(Vector (&rows)[kLanes]) {
  Lanes low = {};
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) low[lane] = lane / 2 + lane % 2 * kLanes;
  const Lanes high = low + kLanes / 2;
  UNROLLED for (int round = 0; round < (kLanes == 16 ? 4 : 3); ++round) {
    Vector mixed[kLanes];
    UNROLLED for (int row = 0; row < kLanes; ++row)
      mixed[row] = __builtin_shuffle(rows[row / 2], rows[row / 2 + kLanes / 2], row % 2 ? high : low);
    UNROLLED for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
}

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const TransposedProduct& product, int64_t first_row, Lookahead& one,
                                             Lookahead& other) {
  const TransposedProduct p = product;  // Stores could change the original, for all that the compiler knows.
  const float *left = p.left + first_row, *panel = p.panel;
  float* result = p.result + first_row * p.result_stride;
  Lookahead first = one, second = other;
  Tile<Rows, Vectors> tile;
  tile.each([&](int row, int column, Vector&) INLINED { prefetch(result, row * p.result_stride + column); });
  tile.add_products([&](int row, int64_t k) INLINED { return left[k * p.left_stride + row]; }, {0, p.depth}, panel,
                    first, second);
  one = first, other = second;
  tile.each([&](int row, int column, Vector& sum) INLINED {
    float* to = result + row * p.result_stride + column;
    const int64_t count = column + kLanes < Vectors * kLanes ? kLanes : p.columns - column;
    store(to, p.adds ? sum + load(to, count) : sum, count);
  });
}

}  // namespace

void multiply_transposed(const TransposedProduct& product, Lookahead& one, Lookahead& other) {
  for_each_tile(product.rows, product.columns, [&](int64_t row, auto rows, auto vectors) {
    multiply_tile<decltype(rows)::value, decltype(vectors)::value>(product, row, one, other);
  });
}

void pack_panel(const float* from, int64_t stride, int64_t rows, int64_t columns, float* panel) {
  for (int64_t row = 0; row < rows; ++row, from += stride)
    for (int64_t column = 0; column < columns; column += kLanes, panel += kLanes) {
      prefetch(from, 8 * stride + column);
      store(panel, load(from + column, columns - column));
    }
}

void pack_transposed_panel(const float* from, int64_t stride, int64_t rows, int64_t columns, float* panel) {
  const int64_t width = rounded_up(columns, kLanes);
  for (int64_t column = 0; column < columns; column += kLanes)
    for (int64_t row = 0; row < rows; row += kLanes) {
      Vector square[kLanes];
      UNROLLED for (int lane = 0; lane < kLanes; ++lane)
        square[lane] = column + lane < columns ? load(from + (column + lane) * stride + row, rows - row) : splat(0);
      transpose(square);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane)
        if (row + lane < rows) store(panel + (row + lane) * width + column, square[lane]);
    }
}

}  // namespace hvdtrain
