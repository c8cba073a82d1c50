// These kernels compute BatchNorm in training, with the sum, ReLU and pooling that may follow. Each direction takes
// two passes, which are two kernels, so that the sums of the first can be added up over the ranks for the second.
#include <cmath>
#include <optional>

#include "pooling.h"
#include "rectifier.h"

namespace hvdtrain::BUILD {
namespace {

enum Activation { kNone, kRelu, kRelu6 };
constexpr int64_t kRowsInSum = 64;  // A float sums at most this many rows. Longer sums are kept in doubles.
constexpr int64_t kFloatsAhead = 1024;
constexpr int64_t kFloatsPerThread = 16384;

// A layout views the values as rows. Where channels are few, a row holds several positions to fill the vectors.
struct Layout {
  int64_t channels, positions, width, rows, parts;

  Layout(const Call& call, const Array& values, const Array& scale) : channels(scale.size) {
    require(channels > 0 && values.size > 0 && values.size % channels == 0, "BatchNorm's sizes do not agree.");
    positions = rows = values.size / channels;
    for (width = channels; (width < 64 || (width < 256 && width % kLanes)) && rows % 2 == 0; rows /= 2) width *= 2;
    parts = std::min({int64_t{call.threads}, rows, pieces_in(values.size, kFloatsPerThread)});
  }

  Range rows_of(int64_t part) const { return share_of(rows, part, parts); }

  // Calls visit(offset, column, count) for each vector of these rows.
  template <typename Visit>
  INLINED void for_each_vector(Range some, const Visit visit) const {
    const int64_t size = width;
    for (int64_t start = some.first * size; start < some.end * size; start += size) {
      int64_t column = 0;
      for (; column + kLanes <= size; column += kLanes) visit(start + column, column, kLanes);
      if (column < size) visit(start + column, column, size - column);
    }
  }

  // Returns a row in which each column holds value(channel) for its channel.
  template <typename ValueOf>
  Workspace spread(const ValueOf& value) const {
    Workspace row(width);
    float* values = row.of(0);
    for (int64_t channel = 0; channel < channels; ++channel) values[channel] = value(channel);
    for (int64_t column = channels; column < rounded_up(width, kLanes); ++column)
      values[column] = values[column - channels];
    return row;
  }

  // Returns two sums for each channel: the first sums of all channels, and then the second ones. add(part, rows,
  // two sums in floats, two in doubles) must add a few rows to the floats, which start as zeros, and then add the
  // floats to the doubles.
  template <typename Add>
  std::vector<double> sums(const Call& call, const Add& add) const {
    const int64_t padded = rounded_up(width, kLanes);
    const Workspace short_sums(2 * padded, parts);
    std::vector<double> long_sums(2 * parts * width), totals(2 * channels);
    for_each_part(call, parts, [&](int64_t part) {
      const Range own = rows_of(part);
      float* floats = short_sums.of(part);
      double* doubles = &long_sums[2 * part * width];
      for (int64_t row = own.first; row < own.end; row += kRowsInSum) {
        std::fill_n(floats, 2 * padded, 0.0f);
        add(part, own.piece_at(row, kRowsInSum), floats, floats + padded, doubles, doubles + width);
      }
    });
    for (int64_t start = 0; start < 2 * parts * width; start += channels)
      for (int64_t channel = 0, which = start / width % 2; channel < channels; ++channel)
        totals[which * channels + channel] += long_sums[start + channel];
    return totals;
  }
};

template <typename T>
INLINED inline Vector read_ahead(const T* values, int64_t offset, int64_t count) {
  prefetch(values, offset + kFloatsAhead);
  return load(values + offset, count);
}

INLINED inline void add_to(float* sum, Vector value) { store(sum, load(sum) + value); }

INLINED inline Vector activated(Vector value, int64_t activation) {
  if (activation == kRelu6) value = value > splat(6) ? splat(6) : value;
  return activation == kNone ? value : rectified(value);
}

INLINED inline Vector before_activation(Vector gradient, Vector value, int64_t activation) {
  if (activation == kRelu6) value = value < splat(6) ? value : splat(0);
  return activation == kNone ? gradient : gated(gradient, value);
}

// Both directions compute the output from these coefficients, so that they agree on its sign.
struct Coefficients {
  Workspace means, factors, offsets;

  Coefficients(const Layout& layout, const float* scale, const float* offset, const float* mean,
               const float* inverse_deviation)
      : means(layout.spread([&](int64_t c) { return mean[c]; })),
        factors(layout.spread([&](int64_t c) { return scale[c] * inverse_deviation[c]; })),
        offsets(layout.spread([&](int64_t c) { return offset[c]; })) {}
};

void require_size(int64_t size, std::initializer_list<const Array*> arrays) {
  for (const Array* array : arrays) require(array->size == size, "BatchNorm's sizes do not agree.");
}

// Returns the pooling that follows the BatchNorm, if there is one. In both directions the first integer is the
// activation, and any others describe the pooling.
std::optional<Pooling> pooling_of(const Call& call, const Layout& layout, const Array& x, const Array& y) {
  if (call.integers.size() == 6) return Pooling(&call.integers[1], layout.channels, x.size, y.size);
  require_size(x.size, {&y});
  return std::nullopt;
}

// Returns the sums of the differences from each channel's first value, and then the sums of their squares. A few
// rows at a time are measured from the first of them, so that a large mean cancels before anything is squared.
std::vector<double> moments_of(const Call& call, const Layout& layout, const Value* x) {
  const Workspace origin = layout.spread([&](int64_t channel) { return x[channel]; });
  return layout.sums(call, [&](int64_t, Range rows, float* sums, float* squares, double* long_sums,
                               double* long_squares) {
    const Value* first = x + rows.first * layout.width;
    const float* origins = origin.of(0);
    layout.for_each_vector(rows, [=](int64_t at, int64_t column, int64_t count) INLINED {
      const Vector difference = read_ahead(x, at, count) - load(first + column, count);
      add_to(sums + column, difference);
      add_to(squares + column, difference * difference);
    });
    const double count = rows.size();
    for (int64_t column = 0; column < layout.width; ++column) {
      const double shift = static_cast<double>(first[column]) - origins[column];
      long_sums[column] += sums[column] + count * shift;
      long_squares[column] += squares[column] + shift * (2.0 * sums[column] + count * shift);
    }
  });
}

}  // namespace

// x, scale -> the sums of each channel's values, then those of their squares, then the count of positions
KERNEL(batch_normalization_sums) {
  const Layout layout(call, call.inputs.at(0), call.inputs.at(1));
  const int64_t channels = layout.channels;
  require_size(2 * channels + 1, {&call.outputs.at(0)});
  const Value* x = call.inputs[0].as<Value>();
  const std::vector<double> moments = moments_of(call, layout, x);
  double* sums = call.outputs[0].as<double>();
  for (int64_t channel = 0; channel < channels; ++channel) {
    const double origin = x[channel];
    sums[channel] = moments[channel] + layout.positions * origin;
    sums[channels + channel] = moments[channels + channel] + origin * (moments[channel] + sums[channel]);
  }
  sums[2 * channels] = layout.positions;
}

// x, scale, offset, sums, [addend] -> y, mean, variance, 1 / deviation. The real is epsilon.
KERNEL(batch_normalization) {
  const auto &in = call.inputs, &out = call.outputs;
  const Layout layout(call, in.at(0), in.at(1));
  require_size(layout.channels, {&in.at(2), &out.at(1), &out.at(2), &out.at(3)});
  require_size(2 * layout.channels + 1, {&in.at(3)});
  if (in.size() > 4) require_size(in[0].size, {&in[4], &out[0]});
  const auto pooling = pooling_of(call, layout, in[0], out[0]);
  const Value *x = in[0].as<Value>(), *addend = in.size() > 4 ? in[4].as<Value>() : nullptr;
  const int64_t activation = call.integers.at(0);
  const double *sums = in[3].as<double>(), positions = sums[2 * layout.channels];
  for (int64_t channel = 0; channel < layout.channels; ++channel) {
    const double mean = sums[channel] / positions;
    const double variance = std::max(sums[layout.channels + channel] / positions - mean * mean, 0.0);
    out[1].floats()[channel] = mean;
    out[2].floats()[channel] = variance;
    out[3].floats()[channel] = 1 / std::sqrt(variance + call.reals.at(0));
  }
  const Coefficients known(layout, in[1].floats(), in[2].floats(), out[1].floats(), out[3].floats());
  const float *means = known.means.of(0), *factors = known.factors.of(0), *offsets = known.offsets.of(0);
  Value* y = out[0].as<Value>();
  if (pooling) {
    const Workspace sums_of_line(pooling->output_line_size(), layout.parts);
    return for_each_part(call, layout.parts, [&](int64_t part) {
      const Range lines = share_of(pooling->output_lines(), part, layout.parts);
      pooling->average(lines, sums_of_line.of(part), y, [=](int64_t at, int64_t channel, Lanes lanes) INLINED {
        prefetch(x, at + kFloatsAhead);
        const Vector centered = lanes.load(x + at) - load(means + channel);
        return activated(multiply_add(centered, load(factors + channel), load(offsets + channel)), activation);
      });
    });
  }
  for_each_part(call, layout.parts, [&](int64_t part) {
    layout.for_each_vector(layout.rows_of(part), [=](int64_t at, int64_t column, int64_t count) INLINED {
      const Vector centered = read_ahead(x, at, count) - load(means + column);
      Vector value = multiply_add(centered, load(factors + column), load(offsets + column));
      if (addend) value += read_ahead(addend, at, count);
      prefetch(y, at + kFloatsAhead);
      store(y + at, activated(value, activation), count);
    });
  });
}

namespace {

// This class reads the inputs that both passes of the gradient share: the gradient of y, x, scale, offset, mean and
// 1 / deviation.
class Backward {
 public:
  const Layout layout;
  const Coefficients known;

  explicit Backward(const Call& call)
      : layout(checked_layout(call)),
        known(layout, call.inputs[2].floats(), call.inputs[3].floats(), call.inputs[4].floats(),
              call.inputs[5].floats()),
        call_(call),
        pooling_(pooling_of(call, layout, call.inputs[1], call.inputs[0])),
        unpooled_(pooling_ ? kRowsInSum * layout.width + kLanes : 0, layout.parts) {}

  // Calls visit(offset, column, count, centered x, gradient before the activation) for a few rows.
  template <typename Visit>
  INLINED void for_each_gradient(int64_t part, Range rows, const Visit visit) const {
    const Value *x = call_.inputs[1].as<Value>(), *given = call_.inputs[0].as<Value>();
    const float *means = known.means.of(0), *factors = known.factors.of(0), *offsets = known.offsets.of(0);
    const int64_t activation = call_.integers[0];
    const int64_t start = rows.first * layout.width, in_row = layout.width / layout.channels;
    const Value* of_y = pooling_ ? unpooled_.of<Value>(part) : given + start;
    if (pooling_) pooling_->spread(given, {rows.first * in_row, rows.end * in_row}, unpooled_.of<Value>(part));
    layout.for_each_vector(rows, [=](int64_t at, int64_t column, int64_t count) INLINED {
      const Vector centered = read_ahead(x, at, count) - load(means + column);
      const Vector value = multiply_add(centered, load(factors + column), load(offsets + column));
      visit(at, column, count, centered, before_activation(read_ahead(of_y, at - start, count), value, activation));
    });
  }

 private:
  static Layout checked_layout(const Call& call) {
    const auto& in = call.inputs;
    const Layout layout(call, in.at(1), in.at(2));
    require_size(layout.channels, {&in.at(3), &in.at(4), &in.at(5)});
    require(!call.integers.empty(), "BatchNorm needs its activation.");
    return layout;
  }

  const Call& call_;
  const std::optional<Pooling> pooling_;
  const Workspace unpooled_;
};

}  // namespace

// Backward's inputs -> sums, gradient of scale, gradient of offset
// The sums are those of the gradient, then those of the gradient times the centered x, then the count of positions.
KERNEL(batch_normalization_gradient_sums) {
  const auto& out = call.outputs;
  const Backward backward(call);
  const Layout& layout = backward.layout;
  const int64_t channels = layout.channels;
  require_size(2 * channels + 1, {&out.at(0)});
  require_size(channels, {&out.at(1), &out.at(2)});
  const auto totals = layout.sums(call, [&](int64_t part, Range rows, float* sums, float* dots, double* long_sums,
                                            double* long_dots) {
    const auto add = [=](int64_t, int64_t column, int64_t, Vector centered, Vector gradient) INLINED {
      add_to(sums + column, gradient);
      add_to(dots + column, gradient * centered);
    };
    backward.for_each_gradient(part, rows, add);
    for (int64_t column = 0; column < layout.width; ++column)
      long_sums[column] += sums[column], long_dots[column] += dots[column];
  });
  *std::copy(totals.begin(), totals.end(), out[0].as<double>()) = layout.positions;
  for (int64_t channel = 0; channel < channels; ++channel) {
    out[1].floats()[channel] = totals[channels + channel] * call.inputs[5].floats()[channel];
    out[2].floats()[channel] = totals[channel];
  }
}

// Backward's inputs, the sums from batch_normalization_gradient_sums -> the gradient of x
KERNEL(batch_normalization_gradient) {
  const Backward backward(call);
  const Layout& layout = backward.layout;
  const int64_t channels = layout.channels;
  require_size(2 * channels + 1, {&call.inputs.at(6)});
  require_size(call.inputs[1].size, {&call.outputs.at(0)});
  const double *totals = call.inputs[6].as<double>(), positions = totals[2 * channels];
  const float* inverse_deviation = call.inputs[5].floats();
  const Workspace level = layout.spread([&](int64_t c) { return totals[c] / positions; });
  const Workspace slope = layout.spread(
      [&](int64_t c) { return totals[channels + c] * inverse_deviation[c] * inverse_deviation[c] / positions; });
  const float *levels = level.of(0), *slopes = slope.of(0), *factors = backward.known.factors.of(0);
  Value* of_x = call.outputs[0].as<Value>();
  const auto write = [=](int64_t at, int64_t column, int64_t count, Vector centered, Vector gradient) INLINED {
    const Vector unexplained = gradient - load(levels + column) - centered * load(slopes + column);
    prefetch(of_x, at + kFloatsAhead);
    store(of_x + at, unexplained * load(factors + column), count);
  };
  for_each_part(call, layout.parts, [&](int64_t part) {
    const Range own = layout.rows_of(part);
    for (int64_t row = own.first; row < own.end; row += kRowsInSum)
      backward.for_each_gradient(part, own.piece_at(row, kRowsInSum), write);
  });
}

// x, mean, 1 / deviation -> x with a mean of 0 and a deviation of 1, and with one more channel that holds ones
KERNEL(standardized_with_ones) {
  const auto& in = call.inputs;
  const Layout layout(call, in.at(0), in.at(1));
  const int64_t channels = layout.channels;
  require_size(channels, {&in.at(2)});
  require_size(layout.positions * (channels + 1), {&call.outputs.at(0)});
  call.in_parallel(layout.positions, [&, channels](int64_t first, int64_t end) {
    const Value* x = in[0].as<Value>() + first * channels;
    const float *means = in[1].floats(), *factors = in[2].floats();
    for (Value* to = call.outputs[0].as<Value>() + first * (channels + 1); first < end; ++first, x += channels) {
      for (int64_t at = 0; at < channels; at += kLanes) {
        const Lanes lanes(channels - at);
        lanes.store(to + at, (lanes.load(x + at) - lanes.load(means + at)) * lanes.load(factors + at));
      }
      to += channels;
      store(to++, splat(1), 1);
    }
  });
}

}  // namespace hvdtrain::BUILD
