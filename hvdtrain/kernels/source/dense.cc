// The large matrix products of dense layers and of their gradients.
#include "kernel.h"
#include "packed_product.h"

namespace hvdtrain::layers {
namespace {

// A packed block of the right matrix, and the source of the next, stay in the second cache.
constexpr int64_t kBlockDepth = 512;
constexpr int64_t kBlockWidth = 2 * kPanelColumns;
constexpr int64_t kBlockHeight = 1026;  // Of the left matrix, where that must be transposed.

void add_column_sums(const float* panels, int64_t rows, int64_t columns, float* sums) {
  for_each_vector(columns, [&](int64_t column, int64_t count) {
    const int64_t first = column / kPanelColumns * kPanelColumns;
    const int64_t width = std::min<int64_t>(kPanelColumns, rounded_up(columns - first, kLanes));
    const float* top = panels + first * rows + column - first;
    Vector sum = splat(0);
    for (int64_t row = 0; row < rows; ++row) sum += load(top + row * width);
    store(sums + column, load(sums + column, count) + sum, count);
  });
}

// result = bias + left right, where no size is 0. The right matrix's rows are added to `column_sums`.
void multiply_in_blocks(const Matrix& left, const Matrix& right, float* bias, const Matrix& result,
                        float* column_sums) {
  const int64_t depth = even_piece(left.columns, kBlockDepth, kLineFloats);
  const int64_t width = even_piece(right.columns, kBlockWidth * kBlockDepth / depth, kPanelColumns);
  const int64_t height = left.is_transposed ? even_piece(left.rows, kBlockHeight, kPanelTileRows) : left.rows;
  const Workspace panels(packed_size(depth, width));
  const ScratchMatrix upright(left.is_transposed ? height : 0, depth);
  for (int64_t row = 0; row < left.rows; row += height) {
    for (int64_t k = 0; k < left.columns; k += depth) {
      Matrix of_left = left.block(row, k, height, depth);
      if (left.is_transposed) {
        copy_matrix(of_left, upright);
        of_left = upright.block(0, 0, of_left.rows, of_left.columns);
      }
      for (int64_t column = 0; column < right.columns; column += width) {
        const Matrix of_right = right.block(k, column, depth, width);
        const Matrix next = column + width < right.columns ? right.block(k, column + width, depth, width)
                                                           : right.block(k + of_right.rows, 0, depth, width);
        pack_panels(of_right, panels.of(0));
        if (column_sums && row == 0)
          add_column_sums(panels.of(0), of_right.rows, of_right.columns, column_sums + column);
        const Matrix of_result = result.block(row, column, height, width);
        const Matrix of_bias{bias ? bias + column : nullptr, of_result.rows, of_result.columns, 0};
        multiply_panels(of_left, panels.of(0), k ? of_result : of_bias, of_result, next);
      }
    }
  }
}

Matrix matrix_of(const Array& array, bool is_transposed = false) {
  require(array.shape.size() == 2, "A product takes matrices.");
  const Matrix matrix{array.floats(), array.extent(0), array.extent(1), array.extent(1)};
  return is_transposed ? matrix.transposed() : matrix;
}

}  // namespace

// Inputs: left, right, and perhaps a bias. Integers: whether each of the two is transposed.
// Outputs: the product, and perhaps the sum of the right matrix's rows, which is a bias's gradient.
KERNEL(dense_product) {
  const Matrix left = matrix_of(call.inputs[0], call.integers[0]), right = matrix_of(call.inputs[1], call.integers[1]);
  const Matrix result = matrix_of(call.outputs[0]);
  float* bias = call.inputs.size() > 2 ? call.inputs[2].floats() : nullptr;
  float* sums = call.outputs.size() > 1 ? call.outputs[1].floats() : nullptr;
  require(left.columns == right.rows && result.rows == left.rows && result.columns == right.columns &&
              (!bias || call.inputs[2].size == right.columns) && (!sums || call.outputs[1].size == right.columns),
          "The sizes of a product's matrices do not match.");
  require(!sums || left.rows > 0, "A product without rows cannot sum the right matrix.");
  if (sums) std::fill_n(sums, right.columns, 0.0f);
  if (result.rows == 0 || result.columns == 0) return;
  if (left.columns == 0)
    return bias ? copy_matrix({bias, result.rows, result.columns, 0}, result) : fill_with_zeros(result);

  // Each thread reads all of one matrix, which should be the smaller.
  if (result.rows > result.columns) {
    call.in_parallel((result.rows + kPanelTileRows - 1) / kPanelTileRows, [&](int64_t first, int64_t end) {
      const int64_t row = first * kPanelTileRows, count = (end - first) * kPanelTileRows;
      multiply_in_blocks(left.some_rows(row, count), right, bias, result.some_rows(row, count), row ? nullptr : sums);
    });
  } else {
    call.in_parallel((result.columns + kPanelColumns - 1) / kPanelColumns, [&](int64_t first, int64_t end) {
      const int64_t column = first * kPanelColumns, count = (end - first) * kPanelColumns;
      multiply_in_blocks(left, right.some_columns(column, count), bias ? bias + column : nullptr,
                         result.some_columns(column, count), sums ? sums + column : nullptr);
    });
  }
}

}  // namespace hvdtrain::layers
