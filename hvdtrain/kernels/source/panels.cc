#include "panels.h"

namespace hvdtrain {
namespace {

typedef int32_t Order __attribute__((vector_size(sizeof(Vector))));

// Each round interleaves the upper half of the rows with the lower half.
INLINED inline void transpose_square(Vector (&rows)[kLanes]) {
  Order low = {};
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) low[lane] = lane / 2 + lane % 2 * kLanes;
  const Order high = low + kLanes / 2;
  UNROLLED for (int round = 0; round < (kLanes == 16 ? 4 : 3); ++round) {
    Vector mixed[kLanes];
    UNROLLED for (int row = 0; row < kLanes; ++row)
      mixed[row] = __builtin_shuffle(rows[row / 2], rows[row / 2 + kLanes / 2], row % 2 ? high : low);
    UNROLLED for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
}

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const TransposedProduct& p, int64_t first_row, Lookahead& lookahead) {
  const int64_t left_stride = p.left_stride;
  const float *left = p.left + first_row, *panel = p.panel;
  Tile<Rows, Vectors> tile;
  for (int64_t depth = p.depth; depth > 0; depth -= Lookahead::kDepthPerStep) {
    lookahead.step();
    const float* end = panel + std::min<int64_t>(depth, Lookahead::kDepthPerStep) * Vectors * kLanes;
    for (; panel != end; left += left_stride) tile.add_products([&](int row) INLINED { return left[row]; }, panel);
  }
  const auto rows = rows_from(p.result + first_row * p.result_stride, p.result_stride);
  const Lanes in_last = last_lanes_of(p.columns);
  if (p.adds) tile.each_at(rows, in_last, [](Vector& sum, float* at, Lanes lanes) INLINED { sum += lanes.load(at); });
  tile.each_at(rows, in_last, [](Vector& sum, float* at, Lanes lanes) INLINED { lanes.store(at, sum); });
}

}  // namespace

void multiply_transposed(const TransposedProduct& product, Lookahead& lookahead) {
  for_each_tile(product.rows, product.columns, [&](int64_t row, auto rows, auto vectors) {
    multiply_tile<decltype(rows)::value, decltype(vectors)::value>(product, row, lookahead);
  });
}

void pack_panel(const float* from, int64_t stride, int64_t rows, int64_t columns, float* panel) {
  const Lanes in_last = last_lanes_of(columns);
  as_constant<kPanelVectors>(pieces_in(columns, kLanes), [&](auto vectors) {
    for (int64_t row = 0; row < rows; ++row, from += stride)
      UNROLLED for (int vector = 0; vector < decltype(vectors)::value; ++vector, panel += kLanes)
        store(panel, vector + 1 < vectors ? load(from + vector * kLanes) : in_last.load(from + vector * kLanes));
  });
}

void pack_transposed_panel(const float* from, int64_t stride, int64_t rows, int64_t columns, float* panel) {
  transpose(from, stride, rows, columns, panel, rounded_up(columns, kLanes));
}

void transpose(const float* from, int64_t stride, int64_t rows, int64_t columns, float* target, int64_t width) {
  for (int64_t column = 0; column < columns; column += kLanes)
    for (int64_t row = 0; row < rows; row += kLanes) {
      Vector square[kLanes];
      const float* next = from + column * stride + row;
      float* to = target + row * width + column;
      const auto move = [&](int64_t height, int64_t across) INLINED {
        const Lanes lanes(height);
        UNROLLED for (int lane = 0; lane < kLanes; ++lane, step_by(next, stride))
          square[lane] = lane < across ? lanes.load(next) : splat(0);
        transpose_square(square);
        UNROLLED for (int lane = 0; lane < kLanes; ++lane, step_by(to, width))
          if (lane < height) store(to, square[lane]);
      };
      row + kLanes <= rows && column + kLanes <= columns ? move(kLanes, kLanes) : move(rows - row, columns - column);
    }
}

}  // namespace hvdtrain
