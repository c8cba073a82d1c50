// This file holds what the methods of convolution share. Arrays are (samples, depth, height, width, channels).
#pragma once

#include <array>

#include "packing.h"
#include "rectifier.h"

namespace hvdtrain::BUILD {

// Window i covers `taps` positions of the source from `source_first + i * source_step`, with zeros outside it.
struct Axis {
  int64_t windows, taps;
  int64_t source_size, source_first, source_step;
  int64_t target_size, target_first, target_step;
  int64_t filter_size, filter_first, filter_step;
};

// This struct describes target (windows x columns) = patches of the source (windows x taps x channels) * filter. A
// convolution is one such product. Its input gradient takes one for each remainder of a position by the strides.
struct Windows {
  int64_t samples, channels, columns;
  std::array<Axis, 3> axes;
  bool filter_is_transposed;

  int64_t count() const { return samples * axes[0].windows * axes[1].windows * axes[2].windows; }
  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  int64_t patch_size() const { return taps() * channels; }

  int64_t source_offset(int64_t sample, int64_t z, int64_t y, int64_t x) const {
    return (((sample * axes[0].source_size + z) * axes[1].source_size + y) * axes[2].source_size + x) * channels;
  }
  int64_t target_offset(int64_t sample, int64_t z, int64_t y, int64_t x) const {
    return (((sample * axes[0].target_size + z) * axes[1].target_size + y) * axes[2].target_size + x) * columns;
  }
  // Returns the index in the whole filter of the tap that has the index `tap` in a window.
  int64_t filter_tap(int64_t tap) const {
    const int64_t along[] = {tap / axes[2].taps / axes[1].taps, tap / axes[2].taps % axes[1].taps, tap % axes[2].taps};
    int64_t found = 0;
    for (int a = 0; a < 3; ++a)
      found = found * axes[a].filter_size + axes[a].filter_first + along[a] * axes[a].filter_step;
    return found;
  }
};

// A target holds the result, and says what happens to a sum before it is stored there. Absent arrays are null.
struct Target {
  Value* values;
  const float* bias;
  const Value* addend;  // The addend may be `values` itself.
  const Value* gate;    // With a gate the result is a gradient, which passes only where the gate is positive.
  bool rectifies;
  float* unfinished = nullptr;  // This keeps sums that come in several parts. It has the shape of `values`.

  // Stores some sums, with the bias, addend, ReLU and gate applied. A sum that comes in several parts waits in
  // `unfinished` until the last. each(array, visit) must call visit(sum, its place in the array, lanes) for each sum,
  // and each_bias(visit) must do so with its place in the bias.
  template <typename Each, typename EachBias>
  INLINED void put(const Each& each, const EachBias& each_bias, bool is_first = true, bool is_last = true) const {
    const auto add = [](Vector& sum, const auto* at, Lanes lanes) INLINED { sum += lanes.load(at); };
    const auto write = [](Vector& sum, auto* at, Lanes lanes) INLINED { lanes.store(at, sum); };
    if (is_first && bias) each_bias(add);
    if (is_first && addend) each(addend, add);
    if (!is_first) each(unfinished, add);
    if (!is_last) return each(unfinished, write);
    if (rectifies) each(values, [](Vector& sum, Value*, Lanes) INLINED { sum = rectified(sum); });
    if (gate) each(gate, [](Vector& sum, const Value* at, Lanes lanes) INLINED { sum = gated(sum, lanes.load(at)); });
    each(values, write);
  }
  void expect(Lookahead& lookahead, int64_t offset, int64_t count, int64_t rows, int64_t stride) const {
    for (const Value* array : {static_cast<const Value*>(values), addend == values ? nullptr : addend, gate})
      lookahead.add(array, offset, count, rows, stride);
  }
};

struct Convolution : Windows {
  const Value* source;
  const float* filter;
  Target target;

  // Packs some rows and columns of the filter into a panel. The rows are places in a patch. No term may span two taps.
  template <typename T>
  void pack_filter(Range rows, Range panel_columns, T* panel) const {
    const int64_t width = rounded_up(panel_columns.size(), kLanes);
    for (int64_t row = rows.first; row < rows.end;) {
      const int64_t channel = row % channels, count = std::min(channels - channel, rows.end - row);
      const float* tap = filter + filter_tap(row / channels) * channels * columns;
      if (filter_is_transposed)
        pack_transposed_panel(tap + panel_columns.first * channels + channel, channels, count, panel_columns.size(),
                              panel);
      else
        pack_panel(tap + channel * columns + panel_columns.first, columns, count, panel_columns.size(), panel);
      row += count, panel += terms_in<T>(count) * width;
    }
  }
  void expect_filter(Lookahead& lookahead, Range rows, Range some_columns) const;
};

struct FilterGradient : Windows {
  const Value *source, *target_gradient;
  float *of_filter, *of_bias;
};

// A division shares out either the windows or the columns among the threads.
struct Division {
  int64_t window_parts, column_parts;

  Division(int threads, int64_t window_units, int64_t columns, bool prefers_columns) {
    const int64_t panels = pieces_in(columns, kPanelColumns);
    const bool by_columns = panels >= threads ? prefers_columns || window_units < threads : panels > window_units;
    window_parts = by_columns ? 1 : std::min<int64_t>(threads, window_units);
    column_parts = by_columns ? std::min<int64_t>(threads, panels) : 1;
  }
  int64_t parts() const { return window_parts * column_parts; }
  int64_t window_part(int64_t part) const { return part % window_parts; }
  Range windows(int64_t part, int64_t count) const { return share_of(count, window_part(part), window_parts); }
  Range columns(int64_t part, int64_t count) const {
    return share_of(count, part / window_parts, column_parts, kPanelColumns);
  }
};

// The `convolve` functions compute a convolution, and the `find` functions the gradients of its filter and bias. None
// of them takes an empty array.
void convolve_directly(const Call& call, const Convolution& convolution);
void convolve_directly(const Call& call, const Convolution& convolution, const std::vector<Range>& runs_of_windows);
void convolve_by_winograd(const Call& call, const Convolution& convolution);
void convolve_depthwise(const Call& call, const Convolution& convolution);
void find_directly(const Call& call, const FilterGradient& gradient);
void find_by_winograd(const Call& call, const FilterGradient& gradient);
void find_depthwise(const Call& call, const FilterGradient& gradient);

}  // namespace hvdtrain::BUILD
