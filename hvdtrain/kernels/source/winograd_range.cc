#include "winograd_range.h"

#include <cmath>

#include "functions.h"

namespace hvdtrain::BUILD::winograd {
namespace {

// At this ratio of magnitudes, the error is about 1e-5 of a small output in float32. In bfloat16 it is about half of
// what rounding to that type costs.
constexpr float kWidestRatio = kValuesAreFloats ? 256 : 32768;
constexpr float kLargest = 1e30;  // The transforms could take a larger value beyond what a float holds.

// This class holds the largest magnitude among the channels of each position. A NaN counts as infinite, as does any
// magnitude from kLargest on.
class Magnitudes {
 public:
  // Pads each plane to `height` rows of `width`. Its magnitudes start at (top, left), with zeros around them.
  Magnitudes(const Call& call, const Value* values, std::array<int64_t, 4> shape, int64_t top, int64_t left,
             int64_t height, int64_t width)
      : height_(height), width_(width), all_(shape[0] * height * width + kLanes) {
    const int64_t rows = shape[1], columns = shape[2], channels = shape[3];
    call.in_parallel(shape[0] * rows, [&](int64_t first, int64_t end) {
      const Range inside{std::max<int64_t>(0, -left), std::min(columns, width - left)};
      for (int64_t line = first; line < end; ++line) {
        const int64_t y = line % rows + top;
        if (y < 0 || y >= height) continue;
        float* to = &all_[(line / rows * height + y) * width + left];
        for (int64_t x = inside.first; x < inside.end; x += kLanes) {
          const int64_t count = std::min<int64_t>(kLanes, inside.end - x);
          store(to + x, largest_of(values + (line * columns + x) * channels, channels, count), count);
        }
      }
    });
  }

  const float* row(int64_t plane, int64_t y) const { return &all_[(plane * height_ + y) * width_]; }

  float largest() const {
    Vector found = splat(0);
    for (size_t at = 0; at + kLanes < all_.size(); at += kLanes) found = layers::larger(found, load(&all_[at]));
    return layers::folded(found, layers::larger);
  }

 private:
  // Returns the largest magnitude at each of up to kLanes positions. It compares the bits as integers, among which a
  // NaN is the largest.
  static Vector largest_of(const Value* values, int64_t channels, int64_t positions) {
    using Bits = layers::Integers;
    using Halves = int16_t __attribute__((vector_size(sizeof(Vector))));
    using Each = std::conditional_t<kValuesAreFloats, Bits, Halves>;
    constexpr int32_t kWithoutSigns = kValuesAreFloats ? 0x7fffffff : 0x7fff7fff;
    constexpr int64_t kAtOnce = kLanes * kValuesIn<Term>;
    const auto larger = [](auto a, auto b) INLINED { return a > b ? a : b; };
    Vector square[kLanes];
    for (int64_t position = 0; position < kLanes; ++position, values += channels) {
      Each found = {};
      for (int64_t at = 0; position < positions && at < channels; at += kAtOnce) {
        prefetch(values, at + 32 * kAtOnce);
        found = larger(found, (Each)((Bits)terms_along<Term>(values + at, channels - at) & kWithoutSigns));
      }
      square[position] = (Vector)found;
    }
    transpose_square(square);
    Each found = {};
    for (const Vector& lanes : square) found = larger(found, (Each)lanes);
    const Bits bits = kValuesAreFloats ? (Bits)found : larger((Bits)found, (Bits)found << 16);
    return (Vector)bits < kLargest ? (Vector)bits : splat(INFINITY);
  }

  int64_t height_, width_;
  std::vector<float> all_;
};

// Returns the source's magnitudes, padded so that position (y, x) is the first tap of window (y, x).
Magnitudes of_source(const Call& call, const Windows& w, const Value* source) {
  const auto& [depth, height, width] = w.axes;
  return {call, source, {w.samples * depth.source_size, height.source_size, width.source_size, w.channels},
          -height.source_first, -width.source_first, rounded_up(height.windows, 4) + 2,
          rounded_up(width.windows, kLanes) + 2};
}

// Returns the planes of the source that the windows of one plane read.
Range planes_read(const Windows& w, int64_t plane) {
  const Axis& depth = w.axes[0];
  const int64_t first = plane % depth.windows + depth.source_first, start = plane / depth.windows * depth.source_size;
  return {start + std::max<int64_t>(first, 0), start + std::min(first + depth.taps, depth.source_size)};
}

}  // namespace

WidePatches::WidePatches(const Call& call, const Convolution& c)
    : w_(c), down_(pieces_in(c.axes[1].windows, 4)), across_(pieces_in(c.axes[2].windows, 4)),
      are_wide_(c.samples * c.axes[0].windows * down_ * across_) {
  using layers::larger;
  const Magnitudes source = of_source(call, c, c.source);
  call.in_parallel(are_wide_.size() / across_, [&](int64_t first, int64_t end) {
    for (int64_t band = first; band < end; ++band) {
      const Range planes = planes_read(c, band / down_);
      const int64_t top = band % down_ * 4;
      for (int64_t x = 0; x < c.axes[2].windows; x += kLanes) {
        Vector rows[6] = {};
        for (int64_t plane = planes.first; plane < planes.end; ++plane)
          for (int y = 0; y < 6; ++y)
            for (int tap = 0; tap < 3; ++tap) rows[y] = larger(rows[y], load(source.row(plane, top + y) + x + tap));
        Vector most = splat(0), least = splat(INFINITY);
        for (int y = 0; y < 4; ++y) {
          const Vector window = larger(larger(rows[y], rows[y + 1]), rows[y + 2]);
          most = larger(most, window);
          if (top + y < c.axes[1].windows) least = window < least ? window : least;
        }
        least = layers::first_lanes_or(least, c.axes[2].windows - x, INFINITY);
        for (int at = 0; at < kLanes && x + at < c.axes[2].windows; at += 4) {
          const float largest = std::max({most[at], most[at + 1], most[at + 2], most[at + 3]});
          const float smallest = std::min({least[at], least[at + 1], least[at + 2], least[at + 3]});
          are_wide_[band * across_ + (x + at) / 4] = largest > std::min(kWidestRatio * smallest, kLargest);
        }
      }
    }
  });
  count_ = std::count(are_wide_.begin(), are_wide_.end(), 1);
}

std::vector<Range> WidePatches::runs_of_windows() const {
  std::vector<Range> runs;
  const int64_t height = w_.axes[1].windows, width = w_.axes[2].windows;
  for (int64_t line = 0; count_ && line < w_.count() / width; ++line)
    for (int64_t x = 0; x < width; x += 4) {
      if (!are_wide_[(line / height * down_ + line % height / 4) * across_ + x / 4]) continue;
      const Range run{line * width + x, line * width + std::min(x + 4, width)};
      if (!runs.empty() && runs.back().end == run.first) runs.back().end = run.end;
      else runs.push_back(run);
    }
  return runs;
}

bool has_wide_range(const Call& call, const FilterGradient& g) {
  const int64_t planes = g.samples * g.axes[0].windows, height = g.axes[1].windows, width = g.axes[2].windows;
  const Magnitudes source = of_source(call, g, g.source);
  const Magnitudes gradient(call, g.target_gradient, {planes, height, width, g.columns}, 0, 0, height,
                            rounded_up(width, kLanes));
  const float largest_input = source.largest(), largest_gradient = gradient.largest();
  if (!(largest_input * largest_gradient < kLargest)) return true;
  if (largest_input == 0 || largest_gradient == 0) return false;
  // A plain sum's error grows as the root of the sum of its terms' squares. Each term is measured here as a fraction
  // of the largest possible product.
  constexpr float kEnough = 1 / (kWidestRatio * kWidestRatio);
  for (int64_t tap = 0; tap < g.taps(); ++tap) {
    float squares = 0;
    for (int64_t line = 0; line < planes * height && squares < kEnough; ++line) {
      const int64_t plane = line / height, z = plane % g.axes[0].windows + g.axes[0].source_first + tap / 9;
      if (z < 0 || z >= g.axes[0].source_size) continue;
      const int64_t read = plane / g.axes[0].windows * g.axes[0].source_size + z;
      const float *inputs = source.row(read, line % height + tap / 3 % 3) + tap % 3;
      const float* gradients = gradient.row(plane, line % height);
      for (int64_t x = 0; x < width; x += kLanes) {
        const Vector shares = load(inputs + x) / largest_input * (load(gradients + x) / largest_gradient);
        squares += layers::total(shares * shares);
      }
    }
    if (squares < kEnough) return true;
  }
  return false;
}

}  // namespace hvdtrain::BUILD::winograd
