// Scaled dot-product attention, a head and a block of queries at a time. The backward pass computes the
// probabilities again, so that no tensor of queries x keys is kept.
//
// Inputs: queries, keys and values (batch, position, head, width); the mask and dropout's factors (batch, head,
// query, key), each a scalar if there is none. The mask's first three sizes may be 1.
// Integers: whether it is causal; whether a query without keys gets zeros, and not the mean of the values.
// Real: the scale.
#include <cstring>

#include "kernel.h"
#include "product.h"
#include "softmax.h"

namespace hvdtrain::layers {
namespace {

constexpr int64_t kBlockQueries = 48;
enum Input { kQueries, kKeys, kValues, kMask, kFactors, kOutputGradient };

void write_product(const Matrix& a, const Matrix& b, const Matrix& c, bool adds = false) {
  multiply({a.rows, b.columns, a.columns, a.data, a.is_transposed ? 1 : a.stride, a.is_transposed ? a.stride : 1,
            b.data, b.stride, c.data, c.stride, adds});
}

void require_matching_shapes(const Call& call) {
  const Array &queries = call.inputs[kQueries], &keys = call.inputs[kKeys], &values = call.inputs[kValues];
  const std::vector<int64_t> scores{queries.extent(0), queries.extent(2), queries.extent(1), keys.extent(1)};
  bool match = keys.extent(3) == queries.extent(3) && values.extent(1) == keys.extent(1);
  for (int axis : {0, 2}) match &= keys.extent(axis) == queries.extent(axis) && values.extent(axis) == keys.extent(axis);
  require(match, "The shapes of attention's queries, keys and values do not match.");
  require(call.inputs[kFactors].shape.empty() || call.inputs[kFactors].shape == scores, "Dropout has another shape.");
  const Array& mask = call.inputs[kMask];
  for (size_t axis = 0; axis < mask.shape.size(); ++axis)
    require(mask.extent(axis) == scores.at(axis) || (axis < 3 && mask.extent(axis) == 1),
            "The attention mask does not have the shape of the scores.");
}

// One thread's view of the head that it works on.
class Head {
 public:
  explicit Head(const Call& call)
      : call_(call), heads_(call.inputs[kQueries].extent(2)), query_count_(call.inputs[kQueries].extent(1)),
        key_count_(call.inputs[kKeys].extent(1)), scaled_keys_(call.inputs[kKeys].extent(3), key_count_),
        probabilities_(kBlockQueries, key_count_) {}

  void select(int64_t number) {
    sample_ = number / heads_, head_ = number % heads_;
    copy_matrix(part_of(call_.inputs[kKeys]).transposed(), scaled_keys_);
    for (int64_t row = 0; row < scaled_keys_.rows; ++row) scale_row(scaled_keys_.at(row), key_count_, call_.reals[0]);
  }

  Matrix part_of(const Array& array) const {
    const int64_t positions = array.extent(1), width = array.extent(3);
    return {array.floats() + (sample_ * positions * heads_ + head_) * width, positions, width, heads_ * width};
  }

  // For the block that starts at query `first`. The columns end with the last key that the block attends to.
  Matrix probabilities(const Matrix& queries, int64_t first) const {
    int64_t reaches[kBlockQueries], widest = 0;
    for (int64_t row = 0; row < queries.rows; ++row) {
      reaches[row] = reach_of(first + row);
      widest = std::max(widest, reaches[row] || call_.integers[1] ? reaches[row] : key_count_);
    }
    const Matrix block = probabilities_.block(0, 0, queries.rows, widest);
    write_product(queries, scaled_keys_.some_columns(0, widest), block);
    for (int64_t row = 0; row < queries.rows; ++row) {
      float* scores = block.at(row);
      const int64_t reach = reaches[row];
      std::fill(scores + reach, scores + widest, reach || call_.integers[1] ? 0.0f : 1.0f / key_count_);
      if (reach == 0) continue;
      if (const uint8_t* __restrict allowed = mask_of(first + row))
        for (int64_t key = 0; key < reach; ++key) scores[key] = allowed[key] ? scores[key] : -INFINITY;
      scale_row(scores, reach, 1 / write_exponentials(scores, reach, scores).sum);
    }
    return block;
  }

  // The number of keys up to the last that this query may attend to.
  int64_t reach_of(int64_t query) const {
    const int64_t reach = call_.integers[0] ? std::min(query + 1, key_count_) : key_count_;
    const uint8_t* allowed = mask_of(query);
    if (!allowed) return reach;
    const auto* last = static_cast<const uint8_t*>(memrchr(allowed, 1, reach));
    return last ? last - allowed + 1 : 0;
  }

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
  const uint8_t* mask_of(int64_t query) const {
    const Array& mask = call_.inputs[kMask];
    if (mask.shape.empty() || key_count_ == 0) return nullptr;
    int64_t row = 0, axis = 0;
    for (const int64_t index : {sample_, head_, query}) {
      const int64_t size = mask.shape[axis++];
      row = row * size + (size == 1 ? 0 : index);
    }
    return mask.as<uint8_t>() + row * key_count_;
  }

  const Call& call_;
  const int64_t heads_, query_count_, key_count_;
  const ScratchMatrix scaled_keys_, probabilities_;
  int64_t sample_ = 0, head_ = 0;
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
  call.in_parallel(heads_of_all_samples(call), [&](int64_t first_head, int64_t end) {
    Head head(call);
    const ScratchMatrix queries(query_count, call.inputs[kQueries].extent(3));
    const ScratchMatrix values(key_count, call.inputs[kValues].extent(3));
    for (int64_t number = first_head; number < end; ++number) {
      head.select(number);
      copy_matrix(head.part_of(call.inputs[kQueries]), queries);
      copy_matrix(head.part_of(call.inputs[kValues]), values);
      for (int64_t first = 0; first < query_count; first += kBlockQueries) {
        const Matrix weights = head.probabilities(queries.some_rows(first, kBlockQueries), first);
        head.apply_dropout(weights, first);
        write_product(weights, values, head.part_of(call.outputs[0]).some_rows(first, kBlockQueries));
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
    const ScratchMatrix queries(query_count, key_width), keys(key_count, key_width), d_keys(key_count, key_width);
    const ScratchMatrix values_by_column(value_width, key_count), d_values(key_count, value_width);
    const ScratchMatrix d_outputs(query_count, value_width), d_block(kBlockQueries, key_count);
    for (int64_t number = first_head; number < end; ++number) {
      head.select(number);
      copy_matrix(head.part_of(call.inputs[kQueries]), queries);
      copy_matrix(head.part_of(call.inputs[kKeys]), keys);
      copy_matrix(head.part_of(call.inputs[kValues]).transposed(), values_by_column);
      copy_matrix(head.part_of(call.inputs[kOutputGradient]), d_outputs);
      fill_with_zeros(d_keys);
      fill_with_zeros(d_values);
      for (int64_t first = 0; first < query_count; first += kBlockQueries) {
        const Matrix own_queries = queries.some_rows(first, kBlockQueries);
        const Matrix own_d_outputs = d_outputs.some_rows(first, kBlockQueries);
        const Matrix weights = head.probabilities(own_queries, first);
        const Matrix d_scores = d_block.block(0, 0, weights.rows, weights.columns);
        write_product(own_d_outputs, values_by_column.some_columns(0, weights.columns), d_scores);
        head.apply_dropout(d_scores, first);
        for (int64_t row = 0; row < weights.rows; ++row) {
          const float scale = head.reach_of(first + row) ? call.reals[0] : 0;  // Masked scores are constants.
          through_softmax(weights.at(row), weights.columns, scale, d_scores.at(row));
        }
        head.apply_dropout(weights, first);
        write_product(weights.transposed(), own_d_outputs, d_values, true);
        write_product(d_scores.transposed(), own_queries, d_keys, true);
        write_product(d_scores, keys, head.part_of(call.outputs[0]).some_rows(first, kBlockQueries));
      }
      copy_matrix(d_keys, head.part_of(call.outputs[1]));
      copy_matrix(d_values, head.part_of(call.outputs[2]));
    }
  });
}

}  // namespace hvdtrain::layers
