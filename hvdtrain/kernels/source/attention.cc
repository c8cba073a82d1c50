// These kernels compute scaled dot-product attention, one head and one block of queries at a time. The backward pass
// computes the probabilities again, so that no tensor of queries x keys is kept.
//
// Inputs: queries, keys and values (batch, position, head, width); the mask, dropout's factors, and a bias of the scores
// (batch, head, query, key), each a scalar if there is none. The first three sizes of the mask and the bias may be 1.
// Integer: whether it is causal.
// Reals: the scale; what the weights of a query without keys add up to, which is 0, 1 or NaN.
#include <cstring>

#include "kernel.h"
#include "product.h"
#include "softmax.h"

namespace hvdtrain::BUILD::layers {
namespace {

constexpr int64_t kBlockQueries = 48;
constexpr float kVanishingBias = -5e8;  // A key whose bias is so far below the others' has a weight of 0.
enum Input { kQueries, kKeys, kValues, kMask, kFactors, kBias, kOutputGradient };

void write_product(const Terms& a, const Terms& b, const Matrix& c, bool adds = false) {
  multiply({a.rows, b.columns, a.columns, a.data, a.is_transposed ? 1 : a.stride, a.is_transposed ? a.stride : 1,
            b.data, b.stride, c.data, c.stride, adds});
}

// Returns the transpose of a block as a left operand. In bfloat16 its terms are copied into `room`.
Terms as_transposed_left(const Matrix& block, const ScratchOf<Term>& room) {
#ifdef BFLOAT16
  return as_right(block, room).transposed();
#else
  return block.transposed();
#endif
}

void require_matching_shapes(const Call& call) {
  const Array &queries = call.inputs[kQueries], &keys = call.inputs[kKeys], &values = call.inputs[kValues];
  const std::vector<int64_t> scores{queries.extent(0), queries.extent(2), queries.extent(1), keys.extent(1)};
  bool match = keys.extent(3) == queries.extent(3) && values.extent(1) == keys.extent(1);
  for (int axis : {0, 2}) match &= keys.extent(axis) == queries.extent(axis) && values.extent(axis) == keys.extent(axis);
  require(match, "The shapes of attention's queries, keys and values do not match.");
  require(call.inputs[kFactors].shape.empty() || call.inputs[kFactors].shape == scores, "Dropout has another shape.");
  for (const Array* mask : {&call.inputs[kMask], &call.inputs[kBias]})
    for (size_t axis = 0; axis < mask->shape.size(); ++axis)
      require(mask->extent(axis) == scores.at(axis) || (axis < 3 && mask->extent(axis) == 1),
              "The attention mask does not have the shape of the scores.");
}

// This class is one thread's view of the head that it works on.
class Head {
 public:
  explicit Head(const Call& call)
      : call_(call), heads_(call.inputs[kQueries].extent(2)), query_count_(call.inputs[kQueries].extent(1)),
        key_count_(call.inputs[kKeys].extent(1)), key_width_(call.inputs[kKeys].extent(3)),
        keys_by_column_(terms_in<Term>(key_width_), key_count_), query_room_(kBlockQueries, terms_in<Term>(key_width_)),
        probabilities_(kBlockQueries, key_count_) {}

  void select(int64_t number) {
    sample_ = number / heads_, head_ = number % heads_;
    as_right(part_of(call_.inputs[kKeys]).transposed(), keys_by_column_);
  }

  MatrixOf<Value> part_of(const Array& array) const {
    const int64_t positions = array.extent(1), width = array.extent(3);
    return {array.as<Value>() + (sample_ * positions * heads_ + head_) * width, positions, width, heads_ * width};
  }
  MatrixOf<Value> block_of(const Array& array, int64_t first) const {
    return part_of(array).some_rows(first, kBlockQueries);
  }

  // Returns the attention weights, before dropout, of the block that starts at query `first`. The columns end with the
  // last key that the block attends to.
  Matrix probabilities(int64_t first) {
    const Terms queries = as_left(block_of(call_.inputs[kQueries], first), query_room_);
    const float scale = call_.reals[0], without_keys = call_.reals[1];
    int64_t widest = 0;
    for (int64_t row = 0; row < queries.rows; ++row) {
      reaches_[row] = reach_of(first + row);
      widest = std::max(widest, reaches_[row] || without_keys == 0 ? reaches_[row] : key_count_);
    }
    const Matrix block = probabilities_.block(0, 0, queries.rows, widest);
    write_product(queries, keys_by_column_.some_columns(0, widest), block);
    for (int64_t row = 0; row < queries.rows; ++row) {
      float* scores = block.at(row);
      const int64_t reach = reaches_[row];
      std::fill(scores + reach, scores + widest, reach ? 0.0f : without_keys / key_count_);
      if (reach == 0) continue;
      const float* bias = row_of<float>(kBias, first + row);
      for_each_vector(reach, [&](int64_t i, int64_t n) {
        store(scores + i, load(scores + i) * scale + (bias ? load(bias + i, n) : splat(0)), n);
      });
      if (const uint8_t* __restrict allowed = row_of<uint8_t>(kMask, first + row))
        for (int64_t key = 0; key < reach; ++key) scores[key] = allowed[key] ? scores[key] : -INFINITY;
      scale_row(scores, reach, 1 / write_exponentials(scores, reach, scores).sum);
    }
    return block;
  }

  // Returns whether the query in this row of the latest block may attend to any key.
  bool has_keys(int64_t row) const { return reaches_[row] > 0; }

  void apply_dropout(const Matrix& block, int64_t first) const {
    if (call_.inputs[kFactors].shape.empty()) return;
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t query = (sample_ * heads_ + head_) * query_count_ + first + row;
      const float* factors = call_.inputs[kFactors].floats() + query * key_count_;
      float* to = block.at(row);
      for_each_vector(block.columns, [&](int64_t i, int64_t n) {
        store(to + i, load(to + i, n) * load(factors + i, n), n);
      });
    }
  }

 private:
  // Returns the number of keys up to and including the last that this query may attend to.
  int64_t reach_of(int64_t query) const {
    int64_t reach = call_.integers[0] ? std::min(query + 1, key_count_) : key_count_;
    if (const uint8_t* allowed = row_of<uint8_t>(kMask, query)) {
      const auto* last = static_cast<const uint8_t*>(memrchr(allowed, 1, reach));
      return last ? last - allowed + 1 : 0;
    }
    if (const float* bias = row_of<float>(kBias, query))
      while (reach > 1 && bias[reach - 1] - bias[0] < kVanishingBias) --reach;
    return reach;
  }

  template <typename T>
  const T* row_of(Input input, int64_t query) const {
    const Array& mask = call_.inputs[input];
    if (mask.shape.empty() || key_count_ == 0) return nullptr;
    int64_t row = 0, axis = 0;
    for (const int64_t index : {sample_, head_, query}) {
      const int64_t size = mask.shape[axis++];
      row = row * size + (size == 1 ? 0 : index);
    }
    return mask.as<T>() + row * key_count_;
  }

  const Call& call_;
  const int64_t heads_, query_count_, key_count_, key_width_;
  const ScratchOf<Term> keys_by_column_, query_room_;
  const ScratchMatrix probabilities_;
  int64_t sample_ = 0, head_ = 0, reaches_[kBlockQueries];
};

// Turns the gradient of a row of probabilities into that of the products of a query with the keys.
void through_softmax(const float* probabilities, int64_t size, float scale, float* gradient) {
  Vector products = splat(0);
  for_each_vector(size, [&](int64_t i, int64_t n) {
    products = multiply_add(load(probabilities + i, n), load(gradient + i, n), products);
  });
  const float mean = total(products);
  for_each_vector(size, [&](int64_t i, int64_t n) {
    store(gradient + i, (load(gradient + i, n) - mean) * load(probabilities + i, n) * scale, n);
  });
}

int64_t heads_of_all_samples(const Call& call) {
  return call.inputs[kQueries].extent(0) * call.inputs[kQueries].extent(2);
}

}  // namespace

KERNEL(attention) {
  require_matching_shapes(call);
  const int64_t query_count = call.inputs[kQueries].extent(1), key_count = call.inputs[kKeys].extent(1);
  const int64_t value_width = call.inputs[kValues].extent(3);
  call.in_parallel(heads_of_all_samples(call), [&](int64_t first_head, int64_t end) {
    Head head(call);
    const ScratchOf<Term> values(key_count, value_width), room(kBlockQueries, key_count);
    const ScratchMatrix sums(kBlockQueries, value_width);
    for (int64_t number = first_head; number < end; ++number) {
      head.select(number);
      as_right(head.part_of(call.inputs[kValues]), values);
      for (int64_t first = 0; first < query_count; first += kBlockQueries) {
        const Matrix weights = head.probabilities(first);
        head.apply_dropout(weights, first);
        write_product(as_left(weights, room), values, sums);
        copy_matrix(sums.some_rows(0, weights.rows), head.block_of(call.outputs[0], first));
      }
    }
  });
}

// Outputs: the gradients of the queries, the keys and the values.
KERNEL(attention_gradient) {
  require_matching_shapes(call);
  const int64_t query_count = call.inputs[kQueries].extent(1), key_count = call.inputs[kKeys].extent(1);
  const int64_t key_width = call.inputs[kKeys].extent(3), value_width = call.inputs[kValues].extent(3);
  call.in_parallel(heads_of_all_samples(call), [&](int64_t first_head, int64_t end) {
    Head head(call);
    const ScratchOf<Term> keys(key_count, key_width), values_by_column(terms_in<Term>(value_width), key_count);
    const ScratchOf<Term> wide_room(kBlockQueries, key_count), room(kBlockQueries, std::max(key_width, value_width));
    const ScratchMatrix d_queries(kBlockQueries, key_width), d_keys(key_count, key_width);
    const ScratchMatrix d_values(key_count, value_width), d_block(kBlockQueries, key_count);
    for (int64_t number = first_head; number < end; ++number) {
      head.select(number);
      as_right(head.part_of(call.inputs[kKeys]), keys);
      as_right(head.part_of(call.inputs[kValues]).transposed(), values_by_column);
      fill_with_zeros(d_keys);
      fill_with_zeros(d_values);
      for (int64_t first = 0; first < query_count; first += kBlockQueries) {
        const auto d_outputs = head.block_of(call.inputs[kOutputGradient], first);
        const Matrix weights = head.probabilities(first);
        const Matrix d_scores = d_block.block(0, 0, weights.rows, weights.columns);
        write_product(as_left(d_outputs, room), values_by_column.some_columns(0, weights.columns), d_scores);
        head.apply_dropout(d_scores, first);
        for (int64_t row = 0; row < weights.rows; ++row) {
          if (head.has_keys(row)) through_softmax(weights.at(row), weights.columns, call.reals[0], d_scores.at(row));
          else fill_with_zeros(d_scores.some_rows(row, 1));  // Masked scores are constants.
        }
        head.apply_dropout(weights, first);
        write_product(as_transposed_left(weights, wide_room), as_right(d_outputs, room), d_values, true);
        write_product(as_transposed_left(d_scores, wide_room),
                      as_right(head.block_of(call.inputs[kQueries], first), room), d_keys, true);
        write_product(as_left(d_scores, wide_room), keys, d_queries);
        copy_matrix(d_queries.some_rows(0, weights.rows), head.block_of(call.outputs[0], first));
      }
      copy_matrix<float>(d_keys, head.part_of(call.outputs[1]));
      copy_matrix<float>(d_values, head.part_of(call.outputs[2]));
    }
  });
}

}  // namespace hvdtrain::BUILD::layers
