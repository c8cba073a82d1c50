// These kernels compute a convolution and its two gradients. kernels/convolutions.py lists their integers.
#include "convolution.h"

namespace hvdtrain::BUILD {
namespace {

enum Method { kDirect, kWinograd, kDepthwise };
enum Setting { kMethod, kSamples, kChannels, kColumns, kFirstAxis, kHasBias = 19, kHasAddend, kRectifies, kHasGate };

// Returns the windows of the forward convolution that the integers describe, also when a gradient calls it.
Windows windows_of(const Call& call) {
  require(call.integers.size() >= kHasBias, "A convolution lacks some of its sizes.");
  const int64_t* integers = call.integers.data();
  Windows windows{integers[kSamples], integers[kChannels], integers[kColumns], {}, false};
  for (int a = 0; a < 3; ++a) {
    const int64_t* of_axis = integers + kFirstAxis + 5 * a;
    const int64_t input = of_axis[0], output = of_axis[1], taps = of_axis[2], stride = of_axis[3], pad = of_axis[4];
    require(input > 0 && output > 0 && taps > 0 && stride > 0 && pad >= 0, "A convolution has an empty axis.");
    require(integers[kMethod] != kWinograd || (stride == 1 && (a == 0 || taps == 3)), "Winograd needs 3 x 3 taps.");
    windows.axes[a] = {output, taps, input, -pad, stride, output, 0, 1, taps, 0, 1};
  }
  require(windows.samples > 0 && windows.channels > 0 && windows.columns > 0, "A convolution is empty.");
  require(integers[kMethod] != kDepthwise || windows.channels == windows.columns, "Depthwise keeps the channels.");
  return windows;
}

void require_sizes(const Call& call, const Windows& w, const Array& input, const Array& filter, const Array& output) {
  const int64_t filter_size = w.patch_size() * (call.integers[kMethod] == kDepthwise ? 1 : w.columns);
  require(input.size == w.source_offset(w.samples, 0, 0, 0) && output.size == w.count() * w.columns &&
              filter.size == filter_size,
          "The arrays of a convolution do not have the sizes that it was traced with.");
}

Target target_of(const Call& call, int64_t columns) {
  size_t next = 2;
  const auto optional_input = [&](Setting is_given, int64_t size) -> const void* {
    if (!call.integers.at(is_given)) return nullptr;
    require(call.inputs.at(next).size == size, "What is joined to a convolution does not have its size.");
    return call.inputs[next++].data;
  };
  const Array& result = call.outputs.at(0);
  return {result.as<Value>(), static_cast<const float*>(optional_input(kHasBias, columns)),
          static_cast<const Value*>(optional_input(kHasAddend, result.size)),
          static_cast<const Value*>(optional_input(kHasGate, result.size)), call.integers.at(kRectifies) != 0};
}

// Returns an axis of the input gradient, for the input positions that leave this remainder by the stride. Those
// positions all meet the same taps.
Axis reversed(const Axis& axis, int64_t remainder) {
  const int64_t stride = axis.source_step, padded = remainder - axis.source_first;
  const int64_t taps = pieces_in(axis.taps - padded % stride, stride);
  const int64_t last_tap = padded % stride + (taps - 1) * stride;
  return {pieces_in(axis.source_size - remainder, stride), taps,
          axis.target_size, (padded - last_tap) / stride, 1,
          axis.source_size, remainder, stride,
          axis.filter_size, last_tap, -stride};
}

void convolve(const Call& call, const Windows& windows) {
  if (!windows.count()) return;
  const Convolution convolution{windows, call.inputs[0].as<Value>(), call.inputs[1].floats(),
                                target_of(call, windows.columns)};
  switch (call.integers[kMethod]) {
    case kWinograd: return convolve_by_winograd(call, convolution);
    case kDepthwise: return convolve_depthwise(call, convolution);
    default: return convolve_directly(call, convolution);
  }
}

}  // namespace

void Convolution::expect_filter(Lookahead& lookahead, Range rows, Range some_columns) const {
  for (int64_t row = rows.first; row < rows.end;) {
    const int64_t channel = row % channels, count = std::min(channels - channel, rows.end - row);
    const int64_t tap = filter_tap(row / channels) * channels * columns;
    if (filter_is_transposed)
      lookahead.add(filter, tap + some_columns.first * channels + channel, count, some_columns.size(), channels);
    else
      lookahead.add(filter, tap + channel * columns + some_columns.first, some_columns.size(), count, columns);
    row += count;
  }
}

// input, filter, [bias], [addend], [gate] -> output
KERNEL(convolution) {
  const Windows windows = windows_of(call);
  require_sizes(call, windows, call.inputs.at(0), call.inputs.at(1), call.outputs.at(0));
  convolve(call, windows);
}

// gradient of the output, filter, [bias], [addend], [gate] -> gradient of the input
KERNEL(convolution_input_gradient) {
  const Windows forward = windows_of(call);
  require_sizes(call, forward, call.outputs.at(0), call.inputs.at(1), call.inputs.at(0));
  const auto& [depth, height, width] = forward.axes;
  for (int64_t z = 0; z < depth.source_step; ++z)
    for (int64_t y = 0; y < height.source_step; ++y)
      for (int64_t x = 0; x < width.source_step; ++x)
        convolve(call, {forward.samples, forward.columns, forward.channels,
                        {reversed(depth, z), reversed(height, y), reversed(width, x)}, true});
}

// input, gradient of the output -> gradient of the filter, gradient of a bias
KERNEL(convolution_filter_gradient) {
  const Windows windows = windows_of(call);
  require_sizes(call, windows, call.inputs.at(0), call.outputs.at(0), call.inputs.at(1));
  require(call.outputs.at(1).size == windows.columns, "The gradient of a bias has one value for each channel.");
  const FilterGradient gradient{windows, call.inputs[0].as<Value>(), call.inputs[1].as<Value>(),
                                call.outputs[0].floats(), call.outputs[1].floats()};
  switch (call.integers[kMethod]) {
    case kWinograd: return find_by_winograd(call, gradient);
    case kDepthwise: return find_depthwise(call, gradient);
    default: return find_directly(call, gradient);
  }
}

}  // namespace hvdtrain::BUILD
