// These functions copy the operands of a product into the terms, and the order, in which the product reads them.
#pragma once

#include "panels.h"

namespace hvdtrain::BUILD {

// Transposes a square of vectors in place. Each round interleaves the upper half of the rows with the lower half.
INLINED inline void transpose_square(Vector (&rows)[kLanes]) {
  typedef int32_t Order __attribute__((vector_size(sizeof(Vector))));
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

// Fills a target of (rows x columns) terms from its columns, and writes whole vectors. read(column, row, is_whole)
// returns a vector of that column's terms, from that row on.
template <typename T, typename Read>
INLINED inline void transpose(int64_t rows, int64_t columns, T* target, int64_t width, const Read& read) {
  for (int64_t column = 0; column < columns; column += kLanes)
    for (int64_t row = 0; row < rows; row += kLanes) {
      Vector square[kLanes];
      T* to = target + row * width + column;
      const auto move = [&](int64_t height, int64_t across, bool is_whole) INLINED {
        UNROLLED for (int lane = 0; lane < kLanes; ++lane)
          square[lane] = lane < across ? read(column + lane, row, is_whole) : splat(0);
        transpose_square(square);
        UNROLLED for (int lane = 0; lane < kLanes; ++lane, step_by(to, width))
          if (lane < height) store(to, square[lane]);
      };
      // The last term of either axis may lack its second value.
      const bool is_whole = row + kLanes + kValuesIn<T> - 1 <= rows && column + kLanes + kValuesIn<T> - 1 <= columns;
      is_whole ? move(kLanes, kLanes, true) : move(rows - row, columns - column, false);
    }
}

// Writes the terms of a right operand that is stored as (columns x depth). The target's rows are `width` apart.
template <typename From, typename T>
__attribute__((noinline)) void transpose_right(const From* from, int64_t stride, int64_t depth, int64_t columns,
                                               T* target, int64_t width) {
  transpose(terms_in<T>(depth), columns, target, width, [=](int64_t column, int64_t term, bool is_whole) INLINED {
    const int64_t first = term * kValuesIn<T>;
    return terms_along<T>(from + column * stride + first, is_whole ? kLanes * kValuesIn<T> : depth - first);
  });
}

// Writes the terms of a left operand that is stored as (depth x rows). The target's rows are `width` apart.
template <typename From, typename T>
__attribute__((noinline)) void transpose_left(const From* from, int64_t stride, int64_t rows, int64_t depth, T* target,
                                              int64_t width) {
  transpose(rows, terms_in<T>(depth), target, width, [=](int64_t term, int64_t row, bool is_whole) INLINED {
    const From* first = from + term * kValuesIn<T> * stride + row;
    const bool has_next = is_whole || term * kValuesIn<T> + 1 < depth;
    return terms_across<T>(first, has_next ? first + stride : nullptr, is_whole ? kLanes : rows - row);
  });
}

// Fills a panel from a matrix that is stored as (depth x columns), and pads its rows with zeros to whole vectors.
// `pack_transposed_panel` does the same for one that is stored as (columns x depth).
template <typename From, typename T>
__attribute__((noinline)) void pack_panel(const From* from, int64_t stride, int64_t depth, int64_t columns, T* panel) {
  const int64_t in_last = (columns - 1) % kLanes + 1;
  as_constant<kPanelVectors>(pieces_in(columns, kLanes), [&](auto vectors) {
    for (int64_t row = 0; row < depth; row += kValuesIn<T>, from += kValuesIn<T> * stride)
      UNROLLED for (int vector = 0; vector < decltype(vectors)::value; ++vector, panel += kLanes) {
        const From* first = from + vector * kLanes;
        const int64_t count = vector + 1 < vectors ? kLanes : in_last;
        store(panel, terms_across<T>(first, row + 1 < depth ? first + stride : nullptr, count));
      }
  });
}

template <typename From, typename T>
void pack_transposed_panel(const From* from, int64_t stride, int64_t depth, int64_t columns, T* panel) {
  transpose_right(from, stride, depth, columns, panel, rounded_up(columns, kLanes));
}

// Adds the sum of each column of a panel to that column's entry in `sums`.
inline void add_column_sums(const Term* panel, int64_t terms, int64_t columns, float* sums) {
  as_constant<kPanelVectors>(pieces_in(columns, kLanes), [&](auto vectors) {
    Tile<1, decltype(vectors)::value> tile;
    for (int64_t term = 0; term < terms; ++term) tile.add_products([](int) INLINED { return kTermOfOnes; }, panel);
    tile.each_at(rows_from(sums, 0), last_lanes_of(columns),
                 [](Vector& sum, float* at, Lanes lanes) INLINED { lanes.store(at, lanes.load(at) + sum); });
  });
}

}  // namespace hvdtrain::BUILD
