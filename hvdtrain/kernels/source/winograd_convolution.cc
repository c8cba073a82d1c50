// A convolution, or its input gradient, by Winograd's method.
#include "winograd.h"

namespace hvdtrain {
namespace {

using namespace winograd;

constexpr int64_t kCachedFilterFloats = 100'000;
constexpr int64_t kFewPatches = 24;
constexpr int64_t kManyPatches = 48;
constexpr int64_t kMostPatches = 72;
constexpr int64_t kChannelsAtOnce = 32;

struct Slice {
  const float* values;
  int64_t channels;
};

// For each point: sums (patches x columns) = inputs (patches x slices) filter (slices x columns).
struct Products {
  const Slice* slices;
  int64_t slice_count, input_stride;
  float* sums;
  int64_t sum_stride;
  bool adds;
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Products& products, int point, int64_t first_row,
                                             const float* panel, Lookahead& shared_lookahead) {
  const Products p = products;  // Stores could change the original, for all that the compiler knows.
  Lookahead lookahead = shared_lookahead;
  Tile<Rows, Vectors> tile;
  for (const Slice* slice = p.slices; slice < p.slices + p.slice_count; ++slice) {
    const float* inputs = slice->values + point * p.input_stride + first_row * kLanes;
    UNROLLED for (int at = 0; at < Rows * kLanes; at += kLineFloats) prefetch(inputs, p.input_stride + at);
    tile.add_products([&](int row, int64_t k) INLINED { return inputs[row * kLanes + k]; }, {0, slice->channels},
                      panel, lookahead);
  }
  shared_lookahead = lookahead;
  float* sums = p.sums + point * p.sum_stride + first_row * Vectors * kLanes;
  tile.each([&](int row, int column, Vector& sum) INLINED {
    float* to = sums + row * Vectors * kLanes + column;
    store(to, p.adds ? sum + load(to) : sum);
  });
}

int64_t depth_of(const Inputs& inputs, Range slices) {
  int64_t depth = 0;
  for (int64_t slice = slices.first; slice < slices.end; ++slice) depth += inputs.channels_of(slice).size();
  return depth;
}

// Gives a panel for each point, `stride` apart.
void transform_filter(const Convolution& c, const Inputs& inputs, Range slices, Range columns, float* panels,
                      int64_t stride) {
  alignas(64) float taps[9][kLanes * kPanelColumns + kLineFloats];
  for (int64_t slice = slices.first; slice < slices.end; ++slice) {
    const Range channels = inputs.channels_of(slice);
    for (int tap = 0; tap < 9; ++tap) {
      const int64_t row = (inputs.tap_of(slice) * 9 + tap) * c.channels;
      c.pack_filter({row + channels.first, row + channels.end}, columns, taps[tap]);
    }
    const int64_t floats = channels.size() * rounded_up(columns.size(), kLanes);
    for (int64_t at = 0; at < floats; at += kLanes, panels += kLanes) {
      float* next = panels;
      transform<FilterToPoints>([&](int row, int column) INLINED { return load(taps[3 * row + column] + at); },
                                into_points(next, stride));
    }
  }
}

void multiply_points(const Products& products, int64_t patches, int64_t columns, int64_t depth, const float* panels,
                     int64_t stride) {
  const int64_t tiles = pieces_in(patches, most_rows(pieces_in(columns, kLanes)));
  for (int point = 0; point < kPoints; ++point, panels += stride) {
    Lookahead next_panel(panels, stride, stride, tiles * depth);
    for_each_tile(patches, columns, [&](int64_t row, auto rows, auto vectors) {
      multiply_tile<decltype(rows)::value, decltype(vectors)::value>(products, point, row, panels, next_panel);
    });
  }
}

void write_outputs(const Convolution& c, const Blocks& blocks, int64_t block, Range columns, const float* sums,
                   int64_t stride) {
  const Target target = c.target;
  const int64_t across = c.columns, down = c.axes[2].target_size * across, plane = blocks.plane(block);
  blocks.for_each_patch(block, [&](int64_t, const Patch& patch) INLINED {
    const int64_t corner = c.target_offset(patch.sample, plane, patch.y, patch.x);
    for (int64_t column = columns.first; column < columns.end; column += kLanes, sums += kLanes)
      transform<PointsToOutput>(from_points(sums, stride), [&](int y, int x, Vector sum) INLINED {
        const int64_t offset = corner + y * down + x * across;
        target.prefetch_at(offset + 8 * across + column);
        if (y < patch.height && x < patch.width) target.put(sum, offset, column, columns.end - column);
      });
  });
}

int64_t patches_in_block(const Convolution& c) {
  const int64_t filter_floats = kPoints * c.axes[0].taps * c.channels * c.columns;
  // A filter that stays in the cache leaves room for few patches. One that does not must serve many at a time.
  if (filter_floats <= kCachedFilterFloats) return kFewPatches;
  return Blocks::patches_in_plane(c) <= kMostPatches ? kMostPatches : kManyPatches;
}

}  // namespace

void convolve_by_winograd(const Call& call, const Convolution& c) {
  const Blocks blocks(c, patches_in_block(c));
  const Division division(call.threads, blocks.count(), c.columns, blocks.count() < 2 * call.threads);
  const int64_t parts = division.parts(), panel_count = pieces_in(c.columns, kPanelColumns);
  const int64_t width = std::min<int64_t>(kPanelColumns, rounded_up(c.columns, kLanes));
  // A filter that is used once is transformed bit by bit, and never leaves the cache.
  const bool is_kept = blocks.count() > 1;
  const Range all_slices{0, Inputs::slices(c)};
  const int64_t slices_at_once = is_kept ? all_slices.end : kChannelsAtOnce / kLanes;
  const int64_t filter_stride = odd_lines((is_kept ? c.axes[0].taps * c.channels : slices_at_once * kLanes) * width);
  const int64_t sum_stride = odd_lines(blocks.size() * width);
  const Workspace filter(kPoints * filter_stride, is_kept ? panel_count : parts), sums(kPoints * sum_stride, parts);
  const Workspace input_memory(Inputs::floats(c, blocks), parts);
  std::vector<Slice> slice_lists(parts * slices_at_once);

  if (is_kept)
    for_each_part(call, panel_count, [&](int64_t panel) {
      transform_filter(c, Inputs(c, c.source, blocks, nullptr), all_slices,
                       Range{0, c.columns}.piece_at(panel * kPanelColumns, kPanelColumns), filter.of(panel),
                       filter_stride);
    });
  for_each_part(call, parts, [&](int64_t part) {
    Inputs inputs(c, c.source, blocks, input_memory.of(part));
    Slice* list = &slice_lists[part * slices_at_once];
    const Range own_blocks = division.windows(part, blocks.count()), own_columns = division.columns(part, c.columns);
    for (int64_t block = own_blocks.first; block < own_blocks.end; ++block) {
      inputs.move_to(block);
      for (int64_t column = own_columns.first; column < own_columns.end; column += kPanelColumns) {
        const Range columns = own_columns.piece_at(column, kPanelColumns);
        float* panels = filter.of(is_kept ? column / kPanelColumns : part);
        for (int64_t first = 0; first < all_slices.end; first += slices_at_once) {
          const Range slices = all_slices.piece_at(first, slices_at_once);
          if (!is_kept) transform_filter(c, inputs, slices, columns, panels, filter_stride);
          for (int64_t slice = first; slice < slices.end; ++slice)
            list[slice - first] = {inputs.values_of(slice), inputs.channels_of(slice).size()};
          multiply_points({list, slices.size(), inputs.point_stride(), sums.of(part), sum_stride, first > 0},
                          blocks.patches(block).size(), columns.size(), depth_of(inputs, slices), panels,
                          filter_stride);
        }
        write_outputs(c, blocks, block, columns, sums.of(part), sum_stride);
      }
    }
  });
}

}  // namespace hvdtrain
