// This file holds the parts of Winograd's F(4 x 4, 3 x 3), in which a patch of 4 x 4 outputs takes 36 products, not
// 144. Taps in depth are not transformed.
#pragma once

#include "convolution.h"

namespace hvdtrain::BUILD::winograd {

constexpr int kPoints = 36;
// The polynomials are evaluated at 0, ±a, ±b and infinity. This a and b give several times less rounding error than the
// usual 1 and 2.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kScaleOf0 = 1 / (aa * bb), kScaleOfA = 1 / (2 * aa * (aa - bb)), kScaleOfB = 1 / (2 * bb * (bb - aa));

struct InputToPoints {
  static constexpr int kFrom = 6, kTo = 6;
  INLINED static void apply(const Vector* x, Vector* y) {
    const Vector even_a = x[4] - bb * x[2], odd_a = x[3] - bb * x[1];
    const Vector even_b = x[4] - aa * x[2], odd_b = x[3] - aa * x[1];
    y[0] = x[4] - (aa + bb) * x[2] + aa * bb * x[0];
    y[1] = multiply_add(splat(a), odd_a, even_a), y[2] = multiply_add(splat(-a), odd_a, even_a);
    y[3] = multiply_add(splat(b), odd_b, even_b), y[4] = multiply_add(splat(-b), odd_b, even_b);
    y[5] = x[5] - (aa + bb) * x[3] + aa * bb * x[1];
  }
};

struct FilterToPoints {
  static constexpr int kFrom = 3, kTo = 6;
  INLINED static void apply(const Vector* x, Vector* y) {
    const Vector even_a = kScaleOfA * x[0] + kScaleOfA * aa * x[2], even_b = kScaleOfB * x[0] + kScaleOfB * bb * x[2];
    y[0] = kScaleOf0 * x[0];
    y[1] = even_a + kScaleOfA * a * x[1], y[2] = even_a - kScaleOfA * a * x[1];
    y[3] = even_b + kScaleOfB * b * x[1], y[4] = even_b - kScaleOfB * b * x[1];
    y[5] = x[2];
  }
};

struct PointsToOutput {
  static constexpr int kFrom = 6, kTo = 4;
  INLINED static void apply(const Vector* x, Vector* y) {
    const Vector even_a = x[1] + x[2], odd_a = x[1] - x[2], even_b = x[3] + x[4], odd_b = x[3] - x[4];
    y[0] = x[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = aa * even_a + bb * even_b;
    y[3] = x[5] + aa * a * odd_a + bb * b * odd_b;
  }
};

// The next two transforms are the transposes of the last two. The filter's gradient flows through them.
struct OutputToPoints {
  static constexpr int kFrom = 4, kTo = 6;
  INLINED static void apply(const Vector* x, Vector* y) {
    const Vector even_a = x[0] + aa * x[2], odd_a = x[1] + aa * x[3];
    const Vector even_b = x[0] + bb * x[2], odd_b = x[1] + bb * x[3];
    y[0] = x[0];
    y[1] = even_a + a * odd_a, y[2] = even_a - a * odd_a;
    y[3] = even_b + b * odd_b, y[4] = even_b - b * odd_b;
    y[5] = x[3];
  }
};

struct PointsToFilter {
  static constexpr int kFrom = 6, kTo = 3;
  INLINED static void apply(const Vector* x, Vector* y) {
    const Vector even_a = x[1] + x[2], even_b = x[3] + x[4];
    y[0] = kScaleOf0 * x[0] + kScaleOfA * even_a + kScaleOfB * even_b;
    y[1] = kScaleOfA * a * (x[1] - x[2]) + kScaleOfB * b * (x[3] - x[4]);
    y[2] = x[5] + kScaleOfA * aa * even_a + kScaleOfB * bb * even_b;
  }
};

// Applies a transform along both axes, between read(row, column) and write(row, column, value).
template <typename Transform, typename Read, typename Write>
INLINED inline void transform(Read read, Write write) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  Vector half[kTo][kFrom], from[kFrom], to[kTo];
  UNROLLED for (int column = 0; column < kFrom; ++column) {
    UNROLLED for (int row = 0; row < kFrom; ++row) from[row] = read(row, column);
    Transform::apply(from, to);
    UNROLLED for (int row = 0; row < kTo; ++row) half[row][column] = to[row];
  }
  UNROLLED for (int row = 0; row < kTo; ++row) {
    Transform::apply(half[row], to);
    UNROLLED for (int column = 0; column < kTo; ++column) write(row, column, to[column]);
  }
}

// These three return readers and a writer for `transform`. They step a pointer, and so rely on its order: it reads
// column by column and writes row by row.
template <int Rows, typename T>
INLINED inline auto columns_from(const T* first, int64_t down, int64_t across, Lanes lanes = Lanes(kLanes)) {
  return [=, next = first](int row, int) mutable INLINED {
    const Vector value = lanes.load(next);
    step_by(next, row + 1 < Rows ? down : across - (Rows - 1) * down);
    return value;
  };
}
INLINED inline auto from_points(const float* first, int64_t stride) { return columns_from<6>(first, 6 * stride, stride); }
INLINED inline auto into_points(float* next, int64_t stride) {
  return [=](int, int, Vector value) mutable INLINED { store(next, value), step_by(next, stride); };
}

// Rounds `floats` up to an odd number of cache lines. With such a stride the 36 points of a patch fall into different
// sets of the cache.
inline int64_t odd_lines(int64_t floats) { return (pieces_in(floats, kLineFloats) | 1) * kLineFloats; }

// This struct says where a patch's first output lies in each plane, and how many of its rows and columns exist.
struct Patch {
  int64_t sample, y, x, height, width;
};

// This class divides the patches into blocks, each within one plane. The blocks go through the depth first, so that a
// block can reuse most of the transformed inputs of the one before.
class Blocks {
 public:
  Blocks(const Windows& windows, int64_t most_patches)
      : w_(windows),
        down_(pieces_in(windows.axes[1].windows, 4)),
        across_(pieces_in(windows.axes[2].windows, 4)),
        size_(even_piece(patches_in_plane(windows), most_patches)) {
    // A block takes whole rows of patches where it can, since those are contiguous in memory.
    if (size_ < patches_in_plane(windows) && 3 * across_ <= 4 * most_patches)
      size_ = std::max<int64_t>(1, (size_ + across_ / 2) / across_) * across_;
  }

  static int64_t patches_in_plane(const Windows& w) {
    return w.samples * pieces_in(w.axes[1].windows, 4) * pieces_in(w.axes[2].windows, 4);
  }
  int64_t size() const { return size_; }
  int64_t count() const { return pieces_in(patches_in_plane(w_), size_) * w_.axes[0].windows; }
  int64_t plane(int64_t block) const { return block % w_.axes[0].windows; }
  Range patches(int64_t block) const {
    return Range{0, patches_in_plane(w_)}.piece_at(block / w_.axes[0].windows * size_, size_);
  }

  // Returns the offsets of the rows that a block covers in an array of the target's shape, for prefetching. The range
  // is empty unless the block is whole rows that are contiguous.
  Range target_rows(int64_t block) const {
    return rows_of(block, [&](int64_t sample, int64_t y) {
      return w_.target_offset(sample, plane(block), std::min(y, w_.axes[1].target_size), 0);
    });
  }
  Range source_rows(int64_t block) const {
    const int64_t z = w_.axes[0].source_first + plane(block) + w_.axes[0].taps - 1;
    // With one tap in depth, the block above has already read the first two rows.
    const int64_t known = w_.axes[0].taps > 1 ? 0 : 2;
    Range rows = rows_of(block, [&](int64_t sample, int64_t y) {
      return w_.source_offset(sample, z, std::min(y + w_.axes[1].source_first + known, w_.axes[1].source_size), 0);
    });
    return {rows.first, rows.end + (rows.size() ? w_.source_offset(0, 0, 2 - known, 0) : 0)};
  }

  template <typename Visit>
  INLINED void for_each_patch(int64_t block, const Visit& visit) const {
    const Range range = patches(block);
    const int64_t height = w_.axes[1].windows, width = w_.axes[2].windows;
    int64_t sample = range.first / across_ / down_, y = range.first / across_ % down_ * 4;
    int64_t x = range.first % across_ * 4;
    for (int64_t index = 0; index < range.size(); ++index) {
      visit(index, Patch{sample, y, x, std::min<int64_t>(4, height - y), std::min<int64_t>(4, width - x)});
      if ((x += 4) >= width) x = 0, y += 4;
      if (y >= height) y = 0, ++sample;
    }
  }

 private:
  template <typename Offset>
  Range rows_of(int64_t block, const Offset& offset) const {
    if (size_ % across_ || block >= count()) return {0, 0};
    const int64_t first = patches(block).first / across_, last = patches(block).end / across_ - 1;
    if (first / down_ != last / down_ && w_.axes[0].windows > 1) return {0, 0};
    return {offset(first / down_, first % down_ * 4), offset(last / down_, last % down_ * 4 + 4)};
  }

  const Windows& w_;
  int64_t down_, across_, size_;
};

// This class holds the transformed inputs of a block, in slices. A slice is one tap in depth and one vector of
// channels, and has the shape (points, patches, lanes).
class Inputs {
 public:
  Inputs(const Windows& windows, const Value* source, const Blocks& blocks, float* memory)
      : w_(windows), source_(source), blocks_(blocks), memory_(memory), vectors_(pieces_in(w_.channels, kLanes)) {}

  static int64_t slices(const Windows& w) { return w.axes[0].taps * pieces_in(w.channels, kLanes); }
  static int64_t floats(const Windows& w, const Blocks& blocks) {
    return slices(w) * odd_lines(kPoints * odd_lines(blocks.size() * kLanes));
  }

  void move_to(int64_t block) {
    plane_ = blocks_.plane(block);
    const int64_t taps = w_.axes[0].taps;
    for (int64_t tap = plane_ && block == next_block_ ? taps - 1 : 0; tap < taps; ++tap) transform_plane(block, tap);
    next_block_ = block + 1;
  }

  int64_t point_stride() const { return odd_lines(blocks_.size() * kLanes); }
  int64_t slice_stride() const { return odd_lines(kPoints * point_stride()); }
  int64_t tap_of(int64_t slice) const { return slice / vectors_; }
  Range channels_of(int64_t slice) const { return Range{0, w_.channels}.piece_at(slice % vectors_ * kLanes, kLanes); }
  float* values_of(int64_t slice) const { return memory_ + (slice + plane_ * vectors_) % slices(w_) * slice_stride(); }

 private:
  void transform_plane(int64_t block, int64_t tap) const {
    const int64_t z = w_.axes[0].source_first + plane_ + tap, channels = w_.channels;
    const int64_t height = w_.axes[1].source_size, width = w_.axes[2].source_size, row_stride = width * channels;
    const int64_t stride = point_stride(), between_slices = slice_stride();
    float* values = values_of(tap * vectors_);
    const Value* source = source_;
    if (z < 0 || z >= w_.axes[0].source_size) return void(std::fill_n(values, vectors_ * between_slices, 0.0f));
    blocks_.for_each_patch(block, [&](int64_t index, const Patch& patch) INLINED {
      const int64_t y = patch.y + w_.axes[1].source_first, x = patch.x + w_.axes[2].source_first;
      const int64_t corner = w_.source_offset(patch.sample, z, y, x);
      const bool is_whole = y >= 0 && x >= 0 && y + 6 <= height && x + 6 <= width;
      for (int64_t channel = 0; channel < channels; channel += kLanes) {
        const auto write = into_points(values + channel / kLanes * between_slices + index * kLanes, stride);
        const Lanes lanes(channels - channel);
        if (is_whole) {
          transform<InputToPoints>(columns_from<6>(source + corner + channel, row_stride, channels, lanes), write);
          continue;
        }
        transform<InputToPoints>([&](int row, int column) INLINED {
          const bool is_inside = uint64_t(y + row) < uint64_t(height) && uint64_t(x + column) < uint64_t(width);
          return is_inside ? lanes.load(source + (corner + channel + row * row_stride + column * channels)) : splat(0);
        }, write);
      }
    });
  }

  const Windows& w_;
  const Value* source_;
  const Blocks& blocks_;
  float* memory_;
  int64_t vectors_, plane_ = 0, next_block_ = -1;
};

}  // namespace hvdtrain::BUILD::winograd
