// This file computes depthwise convolutions, in which each input channel gives one output channel.
#include "window_cursor.h"

namespace hvdtrain::BUILD {
namespace {

constexpr int kVectors = 4;  // The sums of this many vectors run together, so that none waits for another.
constexpr int64_t kMostWindowsInSum = 1024;

// Calls visit(tap, offset in the source) for the taps of a window that are not padding.
template <typename Visit>
INLINED inline void for_each_tap(const Windows& w, const WindowCursor& window, const Visit& visit) {
  const Range across = window.inside[2];
  const int64_t channels = w.channels;
  for (int64_t z = window.inside[0].first; z < window.inside[0].end; ++z)
    for (int64_t y = window.inside[1].first; y < window.inside[1].end; ++y) {
      const int64_t tap = (z * w.axes[1].taps + y) * w.axes[2].taps;
      const int64_t offset = window.source_offset + w.source_offset(0, z, y, 0);
      for (int64_t x = across.first; x < across.end; ++x) visit(tap + x, offset + x * channels);
    }
}

// Calls visit(first channel, vectors, channels in the last vector) for each group of up to kVectors vectors of
// channels.
template <typename Visit>
INLINED inline void for_each_group(int64_t channels, const Visit& visit) {
  int64_t first = 0;
  for (; first + kVectors * kLanes <= channels; first += kVectors * kLanes)
    visit(first, std::integral_constant<int, kVectors>(), kLanes);
  as_constant<kVectors>(pieces_in(channels - first, kLanes),
                        [&](auto vectors) { visit(first, vectors, channels - first - (vectors - 1) * kLanes); });
}

}  // namespace

void convolve_depthwise(const Call& call, const Convolution& c) {
  const int64_t channels = c.channels, width = rounded_up(channels, kLanes);
  const Workspace packed(c.taps() * width);
  std::fill_n(packed.of(0), c.taps() * width, 0.0f);
  for (int64_t tap = 0; tap < c.taps(); ++tap)
    std::copy_n(c.filter + c.filter_tap(tap) * channels, channels, packed.of(0) + tap * width);
  call.in_parallel(c.count(), [&](int64_t first, int64_t end) {
    const Target target = c.target;
    const Value* source = c.source;
    const float* filter = packed.of(0);
    for (WindowCursor window(c, first); first < end; ++first, window.advance())
      for_each_group(channels, [&](int64_t channel, auto vectors, int64_t in_last) INLINED {
        const auto count = [&](int at) INLINED { return at + kLanes < vectors * kLanes ? kLanes : in_last; };
        Tile<1, decltype(vectors)::value> tile;
        for_each_tap(c, window, [&](int64_t tap, int64_t offset) INLINED {
          const Value* values = source + offset + channel;
          const float* weights = filter + tap * width + channel;
          tile.each([&](int, int at, Vector& sum) INLINED {
            sum = multiply_add(load(values + at, count(at)), load(weights + at), sum);
          });
        });
        const Lanes lanes(in_last);
        target.put([&](auto* array, const auto& visit) INLINED {
          tile.each_at(rows_from(array + window.target_offset + channel, 0), lanes, visit);
        }, [&](const auto& visit) INLINED { tile.each_at(rows_from(target.bias + channel, 0), lanes, visit); });
      });
  });
}

void find_depthwise(const Call& call, const FilterGradient& g) {
  const int64_t channels = g.channels, width = rounded_up(channels, kLanes), taps = g.taps();
  const int64_t parts = std::min<int64_t>(call.threads, g.count());
  const PartialSums of_filter(g.of_filter, g.patch_size(), parts), of_bias(g.of_bias, channels, parts);
  const Workspace sum_memory((taps + 1) * width, parts);  // The bias's sums follow those of the taps.
  for_each_part(call, parts, [&](int64_t part) {
    const Range windows = share_of(g.count(), part, parts);
    const Value *source = g.source, *gradient = g.target_gradient;
    float* sums = sum_memory.of(part);
    WindowCursor window(g, windows.first);
    for (int64_t first = windows.first; first < windows.end; first += kMostWindowsInSum) {
      std::fill_n(sums, (taps + 1) * width, 0.0f);
      for (int64_t left = windows.piece_at(first, kMostWindowsInSum).size(); left > 0; --left, window.advance())
        for_each_group(channels, [&](int64_t channel, auto vectors, int64_t in_last) INLINED {
          const auto count = [&](int at) INLINED { return at + kLanes < vectors * kLanes ? kLanes : in_last; };
          Tile<1, decltype(vectors)::value> factors;
          factors.each([&](int, int at, Vector& factor) INLINED {
            factor = load(gradient + window.target_offset + channel + at, count(at));
            store(sums + taps * width + channel + at, load(sums + taps * width + channel + at) + factor);
          });
          for_each_tap(g, window, [&](int64_t tap, int64_t offset) INLINED {
            const Value* values = source + offset + channel;
            float* to = sums + tap * width + channel;
            factors.each([&](int, int at, Vector& factor) INLINED {
              store(to + at, multiply_add(load(values + at, count(at)), factor, load(to + at)));
            });
          });
        });
      for (int64_t tap = 0; tap <= taps; ++tap) {
        float* to = tap < taps ? of_filter.of(part) + tap * channels : of_bias.of(part);
        for (int64_t channel = 0; channel < channels; ++channel)
          to[channel] = (first > windows.first ? to[channel] : 0) + sums[tap * width + channel];
      }
    }
  });
  of_filter.add_up(call);
  of_bias.add_up(call);
}

}  // namespace hvdtrain::BUILD
