// The product of a matrix with one that is packed into panels, in the order in which the product reads it.
#pragma once

#include "matrix.h"

namespace hvdtrain::layers {

// The sums of a tile, a row of the panel and one value of the left matrix fill the registers.
constexpr int kPanelTileRows = 6;
constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanelWidth = kPanelVectors * kLanes;

inline int64_t packed_size(int64_t rows, int64_t columns) { return rows * rounded_up(columns, kPanelWidth); }

// The panel that starts at a column is at `panels + column * rows`.
inline void pack_panels(const Matrix& from, float* panels) {
  // A few rows at a time read memory in order. A transpose has that order anyway.
  const int64_t height = from.is_transposed ? from.rows : 8;
  for (int64_t row = 0; row < from.rows; row += height) {
    for (int64_t column = 0; column < from.columns; column += kPanelWidth) {
      const Matrix part = from.block(row, column, height, kPanelWidth);
      const Matrix panel{panels + column * from.rows + row * kPanelWidth, part.rows, kPanelWidth, kPanelWidth};
      if (part.columns % kLanes) fill_with_zeros(panel);
      copy_matrix(part, panel);
    }
  }
}

// Brings a matrix into the second cache a line at a time, while the arithmetic goes on.
class Lookahead {
 public:
  Lookahead() = default;
  explicit Lookahead(const Matrix& matrix)
      : row_(matrix.data), rows_left_(matrix.as_stored().rows), width_(matrix.as_stored().columns),
        stride_(matrix.stride) {}

  void fetch_line() {
    if (rows_left_ <= 0) return;
    _mm_prefetch(row_ + column_, _MM_HINT_T1);
    column_ += kLineFloats;
    if (column_ >= width_) column_ = 0, row_ += stride_, --rows_left_;
  }

 private:
  const float* row_ = nullptr;
  int64_t rows_left_ = 0, width_ = 0, stride_ = 0, column_ = 0;
};

struct Tile {
  const float* left;
  int64_t left_stride;
  const float* panel;
  int64_t depth;
  float* result;
  int64_t result_stride;
  int64_t columns;
  const float* start;  // What the product is added to, or null. It may be the result.
  int64_t start_stride;
};

template <int Rows, int Vectors>
void multiply_panel_tile(const Tile& tile, Lookahead& lookahead) {
  Vector sums[Rows][Vectors] = {};
  const float* left = tile.left;
  const float* panel = tile.panel;
  const int64_t stride = tile.left_stride;
  const auto add_terms = [&](int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int64_t k = 0; k < count; ++k, ++left, panel += kPanelWidth) {
      Vector of_panel[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) of_panel[v] = load(panel + v * kLanes);
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) {
        const Vector of_left = splat(left[r * stride]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(of_left, of_panel[v], sums[r][v]);
      }
    }
  };
  const int64_t lines = tile.depth / kLineFloats;
  for (int64_t line = 0; line < lines; ++line) {
    if (line < Rows)
      for (int v = 0; v < Vectors * kLanes; v += kLineFloats)
        _mm_prefetch(tile.result + line * tile.result_stride + v, _MM_HINT_T1);
    lookahead.fetch_line();
    lookahead.fetch_line();
    add_terms(kLineFloats);
  }
  for (int64_t k = lines * kLineFloats; k < tile.depth; ++k) add_terms(1);

  const Tile t = tile;  // Stores cannot change a copy.
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const int64_t count = v == Vectors - 1 ? t.columns - v * kLanes : kLanes;
      if (t.start) sums[r][v] += load(t.start + r * t.start_stride + v * kLanes, count);
      store(t.result + r * t.result_stride + v * kLanes, sums[r][v], count);
    }
  }
}

template <int Rows = kPanelTileRows, int Vectors = kPanelVectors>
inline void multiply_any_panel_tile(int64_t rows, const Tile& tile, Lookahead& lookahead) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_any_panel_tile<Rows - 1, Vectors>(rows, tile, lookahead);
  if constexpr (Vectors > 1)
    if (tile.columns <= (Vectors - 1) * kLanes)
      return multiply_any_panel_tile<Rows, Vectors - 1>(rows, tile, lookahead);
  multiply_panel_tile<Rows, Vectors>(tile, lookahead);
}

// result = start + left panels. `start` may have no data, or a stride of 0. Only packing handles transposes.
inline void multiply_panels(const Matrix& left, const float* panels, const Matrix& start, const Matrix& result,
                            Lookahead lookahead = {}) {
  for (int64_t row = 0; row < left.rows; row += kPanelTileRows) {
    for (int64_t column = 0; column < result.columns; column += kPanelWidth) {
      const Tile tile{left.at(row), left.stride, panels + column * left.columns, left.columns,
                      result.at(row, column), result.stride, std::min<int64_t>(kPanelWidth, result.columns - column),
                      start.data ? start.at(row, column) : nullptr, start.stride};
      multiply_any_panel_tile(left.rows - row, tile, lookahead);
    }
  }
}

}  // namespace hvdtrain::layers
