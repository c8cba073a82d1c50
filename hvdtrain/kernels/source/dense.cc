// This kernel computes the large matrix products of dense layers and of their gradients.
#include "kernel.h"
#include "packed_product.h"

namespace hvdtrain::BUILD::layers {
namespace {

// The blocks are sized so that a packed block of the right matrix, and the source of the next, stay in the L2 cache.
constexpr int64_t kBlockDepth = 512;  // The depth counts terms.
constexpr int64_t kBlockWidth = 2 * kPanelColumns;
// This limits the rows at a time where the left matrix is copied, or unfinished sums need memory of their own.
constexpr int64_t kBlockHeight = 1026;

// Computes result = bias + left * right, and adds the right matrix's rows to `column_sums` if that is given. No size
// may be 0.
template <typename Right, typename Result>
void multiply_in_blocks(const MatrixOf<Value>& left, const MatrixOf<Right>& right, float* bias,
                        const MatrixOf<Result>& result, float* column_sums) {
  const int64_t terms = even_piece(terms_in<Term>(left.columns), kBlockDepth, kLineFloats);
  const int64_t depth = terms * kValuesIn<Term>;
  const int64_t width = even_piece(right.columns, kBlockWidth * kBlockDepth / terms, kPanelColumns);
  // A sum that comes in several parts is rounded only after the last.
  const bool keeps_sums = !std::is_same_v<Result, float> && depth < left.columns;
  const bool is_copied = left.is_transposed || left.stride % kValuesIn<Term>;
  const int64_t height = is_copied || keeps_sums ? even_piece(left.rows, kBlockHeight, kPanelTileRows) : left.rows;
  const Workspace panel_memory(packed_size(terms, width));
  Term* const panels = panel_memory.of<Term>(0);
  const ScratchOf<Term> upright(is_copied ? height : 0, terms);
  const ScratchMatrix kept_sums(keeps_sums ? height : 0, result.columns);
  for (int64_t row = 0; row < left.rows; row += height) {
    Matrix sums = kept_sums;
    if constexpr (std::is_same_v<Result, float>) sums = result.some_rows(row, height);
    for (int64_t k = 0; k < left.columns; k += depth) {
      const Terms of_left = as_left(left.block(row, k, height, depth), upright);
      for (int64_t column = 0; column < right.columns; column += width) {
        const auto of_right = right.block(k, column, depth, width);
        const auto next = column + width < right.columns ? right.block(k, column + width, depth, width)
                                                         : right.block(k + of_right.rows, 0, depth, width);
        pack_panels(of_right, panels);
        for (int64_t at = 0; column_sums && row == 0 && at < of_right.columns; at += kPanelColumns)
          add_column_sums(panels + at * of_left.columns, of_left.columns,
                          of_right.some_columns(at, kPanelColumns).columns, column_sums + column + at);
        const Matrix of_sums = sums.some_columns(column, width);
        const Matrix start = k ? of_sums : Matrix{bias ? bias + column : nullptr, of_left.rows, of_right.columns, 0};
        if (k + depth < left.columns) multiply_panels(of_left, panels, start, of_sums, next);
        else multiply_panels(of_left, panels, start, result.block(row, column, height, width), next);
      }
    }
  }
}

template <typename T>
MatrixOf<T> matrix_of(const Array& array, bool is_transposed = false) {
  require(array.shape.size() == 2, "A product takes matrices.");
  const MatrixOf<T> matrix{array.as<T>(), array.extent(0), array.extent(1), array.extent(1)};
  return is_transposed ? matrix.transposed() : matrix;
}

template <typename Right, typename Result>
void multiply_arrays(const Call& call) {
  const auto left = matrix_of<Value>(call.inputs[0], call.integers[0]);
  const auto right = matrix_of<Right>(call.inputs[1], call.integers[1]);
  const auto result = matrix_of<Result>(call.outputs[0]);
  float* bias = call.inputs.size() > 2 ? call.inputs[2].floats() : nullptr;
  float* sums = call.outputs.size() > 1 ? call.outputs[1].floats() : nullptr;
  require(left.columns == right.rows && result.rows == left.rows && result.columns == right.columns &&
              (!bias || call.inputs[2].size == right.columns) && (!sums || call.outputs[1].size == right.columns),
          "The sizes of a product's matrices do not match.");
  require(!sums || left.rows > 0, "A product without rows cannot sum the right matrix.");
  if (sums) std::fill_n(sums, right.columns, 0.0f);
  if (result.rows == 0 || result.columns == 0) return;
  if (left.columns == 0)
    return bias ? copy_matrix(Matrix{bias, result.rows, result.columns, 0}, result) : fill_with_zeros(result);

  // Each thread reads all of one matrix, so the threads divide the larger one.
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

}  // namespace

// Inputs: left, right, and perhaps a bias. Integers: whether each of the two is transposed.
// Outputs: the product, and perhaps the sum of the right matrix's rows, which is a bias's gradient.
// A transposed left matrix makes the gradient of weights. Otherwise the right matrix is the weights.
KERNEL(dense_product) { call.integers[0] ? multiply_arrays<Value, float>(call) : multiply_arrays<float, Value>(call); }

}  // namespace hvdtrain::BUILD::layers
