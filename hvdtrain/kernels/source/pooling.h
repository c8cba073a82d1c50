// This file averages over windows that tile an array of (samples, depth, height, width, channels) exactly.
#pragma once

#include "pieces.h"

namespace hvdtrain::BUILD {

struct Pooling {
  int64_t channels;
  // These are the input's sizes. The samples count as depth, since no window spans two.
  int64_t depth, height, width;
  // These are a window's sizes.
  int64_t deep, high, wide;

  // The integers are the height and the width of the input, and the three sizes of a window.
  Pooling(const int64_t* integers, int64_t channels, int64_t input_size, int64_t output_size)
      : channels(channels), height(integers[0]), width(integers[1]),
        deep(integers[2]), high(integers[3]), wide(integers[4]) {
    require(*std::min_element(integers, integers + 5) > 0, "A pooling has an empty axis.");
    depth = input_size / (height * width * channels);
    require(depth % deep == 0 && height % high == 0 && width % wide == 0 &&
                input_size == depth * height * width * channels && input_size == output_size * window_size(),
            "The windows of a pooling do not tile its input.");
  }

  int64_t window_size() const { return deep * high * wide; }
  int64_t output_lines() const { return depth / deep * (height / high); }
  int64_t output_line_size() const { return width / wide * channels; }

  // Averages value(offset, channel, lanes) into some lines of the output. `averages` is room for one line.
  template <typename ValueAt>
  void average(Range lines, float* averages, Value* output, const ValueAt value) const {
    const Pooling p = *this;
    const int64_t line_size = p.width * p.channels, output_line_size = line_size / p.wide;
    const float share = 1.0f / window_size();
    for (int64_t line = lines.first; line < lines.end; ++line) {
      const int64_t corner = line / (p.height / p.high) * p.deep * p.height + line % (p.height / p.high) * p.high;
      std::fill_n(averages, output_line_size, 0.0f);
      for (int64_t tap = 0; tap < p.deep * p.high; ++tap) {
        int64_t offset = (corner + tap / p.high * p.height + tap % p.high) * line_size;
        for (float* to = averages; to < averages + output_line_size; to += p.channels, offset += p.wide * p.channels)
          for (int64_t channel = 0; channel < p.channels; channel += kLanes) {
            const Lanes lanes(p.channels - channel);
            Vector sum = splat(0);
            for (int64_t x = 0; x < p.wide; ++x) sum += value(offset + x * p.channels + channel, channel, lanes);
            lanes.store(to + channel, lanes.load(to + channel) + share * sum);
          }
      }
      for (int64_t at = 0; at < output_line_size; at += kLanes)
        store(output + line * output_line_size + at, load(averages + at), output_line_size - at);
    }
  }

  // Writes the input's gradient at some positions, given the output's. It may write up to a vector beyond them.
  void spread(const Value* of_output, Range positions, Value* to) const {
    const Pooling p = *this;
    const float share = 1.0f / window_size();
    for (int64_t position = positions.first; position < positions.end;) {
      const int64_t line = position / p.width, x = position % p.width;
      const int64_t output_line = line / p.height / p.deep * (p.height / p.high) + line % p.height / p.high;
      const Value* from = of_output + (output_line * p.width + x) / p.wide * p.channels;
      const int64_t end = std::min(positions.end, position - x + p.width);
      for (int64_t tap = x % p.wide; position < end; ++position, to += p.channels) {
        for (int64_t channel = 0; channel < p.channels; channel += kLanes)
          store(to + channel, share * load(from + channel, p.channels - channel));
        if (++tap == p.wide) tap = 0, from += p.channels;
      }
    }
  }
};

}  // namespace hvdtrain::BUILD
