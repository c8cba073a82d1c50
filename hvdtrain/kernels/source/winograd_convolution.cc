// This file computes a convolution, or its input gradient, by Winograd's method.
#include "winograd.h"
#include "winograd_range.h"

namespace hvdtrain::BUILD {
namespace {

using namespace winograd;

constexpr int64_t kCachedFilterFloats = 100'000;
constexpr int64_t kCachedInputFloats = 100'000;
constexpr int64_t kFewPatches = 24;
constexpr int64_t kManyPatches = 48;
constexpr int64_t kMostPatches = 72;
constexpr int64_t kChannelsAtOnce = 32;

struct Slice {
  const float* values;
  int64_t channels;
};

// This struct describes a product for each point:
// sums (patches x columns) = inputs (patches x slices) * filter (slices x columns).
struct Products {
  const Slice* slices;
  int64_t slice_count, input_stride;
  float* sums;
  int64_t sum_stride;
  bool adds, inputs_are_far;
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Products& p, int point, int64_t first_row, const float* panel,
                                             Lookahead& lookahead) {
  Tile<Rows, Vectors> tile;
  const int64_t offset = point * p.input_stride + first_row * kLanes;
  for (const Slice *slice = p.slices, *end = slice + p.slice_count; slice != end; ++slice) {
    lookahead.step();
    const float* inputs = slice->values + offset;
    if (p.inputs_are_far) {
      const float* next = inputs;
      step_by(next, p.input_stride);
      UNROLLED for (int at = 0; at < Rows * kLanes; at += kLineFloats) prefetch(next, at);
    }
    for (const float* last = inputs + slice->channels; inputs != last; ++inputs)
      tile.add_products([&](int row) INLINED { return inputs[row * kLanes]; }, panel);
  }
  float* sums = p.sums + point * p.sum_stride + first_row * Vectors * kLanes;
  if (p.adds) tile.each([&](int row, int at, Vector& sum) INLINED { sum += load(sums + row * Vectors * kLanes + at); });
  tile.each([&](int row, int at, Vector& sum) INLINED { store(sums + row * Vectors * kLanes + at, sum); });
}

// Transforms some slices and columns of the filter into a panel for each point. The panels are `stride` apart.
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
    for (int64_t at = 0; at < floats; at += kLanes, panels += kLanes)
      transform<FilterToPoints>([&](int row, int column) INLINED { return load(taps[3 * row + column] + at); },
                                into_points(panels, stride));
  }
}

void expect_filter(const Convolution& c, const Inputs& inputs, Range slices, Range columns, Lookahead& lookahead) {
  const Range first = inputs.channels_of(slices.first);
  const int64_t end = std::min(c.channels, first.first + slices.size() * kLanes);
  for (int tap = 0; tap < 9; ++tap) {
    const int64_t row = (inputs.tap_of(slices.first) * 9 + tap) * c.channels;
    c.expect_filter(lookahead, {row + first.first, row + end}, columns);
  }
}

void multiply_points(const Products& products, int64_t patches, int64_t columns, const float* panels, int64_t stride,
                     Lookahead& lookahead) {
  for (int point = 0; point < kPoints; ++point, panels += stride)
    for_each_tile(patches, columns, [&](int64_t row, auto rows, auto vectors) {
      multiply_tile<decltype(rows)::value, decltype(vectors)::value>(products, point, row, panels, lookahead);
    });
}

void write_outputs(const Convolution& c, const Blocks& blocks, int64_t block, Range columns, const float* sums,
                   int64_t stride, const WidePatches& wide) {
  const Target target = c.target;
  const int64_t across = c.columns, down = c.axes[2].target_size * across, plane = blocks.plane(block);
  blocks.for_each_patch(block, [&](int64_t, const Patch& patch) INLINED {
    if (wide.has(patch.sample, plane, patch.y, patch.x)) return void(sums += rounded_up(columns.size(), kLanes));
    const int64_t corner = c.target_offset(patch.sample, plane, patch.y, patch.x);
    for (int64_t column = columns.first; column < columns.end; column += kLanes, sums += kLanes) {
      const Lanes lanes(columns.end - column);
      const auto write = [&](int64_t height, int64_t width) INLINED {
        Tile<4, 4> outputs;
        transform<PointsToOutput>(from_points(sums, stride),
                                  [&](int y, int x, Vector sum) INLINED { outputs.sums[y][x] = sum; });
        const auto each = [&](auto* array, const auto& visit) INLINED {
          step_by(array, corner + column);
          UNROLLED for (int y = 0; y < 4; ++y, step_by(array, down)) {
            UNROLLED for (int x = 0; x < 4; ++x)
              if (y < height && x < width) visit(outputs.sums[y][x], array + x * across, lanes);
          }
        };
        target.put(each, [&](const auto& visit) INLINED {
          outputs.each([&](int, int, Vector& sum) INLINED { visit(sum, target.bias + column, lanes); });
        });
      };
      patch.height == 4 && patch.width == 4 ? write(4, 4) : write(patch.height, patch.width);
    }
  });
}

bool stays_in_cache(const Convolution& c) {
  return kPoints * c.axes[0].taps * c.channels * c.columns <= kCachedFilterFloats;
}

int64_t patches_in_block(const Convolution& c) {
  // A filter that stays in the cache leaves room for few patches. One that does not is slow to read, so each reading
  // must serve many.
  if (stays_in_cache(c)) return kFewPatches;
  return Blocks::patches_in_plane(c) <= kMostPatches ? kMostPatches : kManyPatches;
}

}  // namespace

void convolve_by_winograd(const Call& call, const Convolution& c) {
  const WidePatches wide(call, c);
  if (wide.are_most()) return convolve_directly(call, c);
  if (const std::vector<Range> runs = wide.runs_of_windows(); !runs.empty()) convolve_directly(call, c, runs);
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
          Lookahead lookahead;
          if (is_kept && !stays_in_cache(c)) {
            lookahead.add(panels, 2 * filter_stride, kPoints * filter_stride);
          } else if (is_kept) {
            const Range targets = blocks.target_rows(block), sources = blocks.source_rows(block + 1);
            if (column == own_columns.first) c.target.expect(lookahead, targets.first, targets.size(), 1, 0);
            if (columns.end == own_columns.end) lookahead.add(c.source, sources.first, sources.size());
          } else if (slices.end < all_slices.end) {
            expect_filter(c, inputs, all_slices.piece_at(slices.end, slices_at_once), columns, lookahead);
          } else {
            expect_filter(c, inputs, {0, slices_at_once}, own_columns.piece_at(columns.end, kPanelColumns), lookahead);
          }
          const int64_t patches = blocks.patches(block).size();
          lookahead.spread_over(kPoints * tiles_in(patches, columns.size()) * slices.size());
          multiply_points({list, slices.size(), inputs.point_stride(), sums.of(part), sum_stride, first > 0,
                           Inputs::floats(c, blocks) > kCachedInputFloats},
                          patches, columns.size(), panels, filter_stride, lookahead);
        }
        write_outputs(c, blocks, block, columns, sums.of(part), sum_stride, wide);
      }
    }
  });
}

}  // namespace hvdtrain::BUILD
