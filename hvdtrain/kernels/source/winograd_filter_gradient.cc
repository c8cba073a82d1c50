// This file computes the gradient of a filter by Winograd's method.
#include "winograd.h"
#include "winograd_range.h"

namespace hvdtrain::BUILD {
namespace {

using namespace winograd;

constexpr int64_t kCachedSumFloats = 120'000;
constexpr int64_t kCachedInputFloats = 100'000;
constexpr int64_t kFewPatches = 32;
constexpr int64_t kManyPatches = 64;
constexpr int64_t kMostBlocksInSum = 32;  // Rounding errors grow with a sum's length, and the transform enlarges them.

// Transforms a block of the target's gradient into a panel for each point, and adds it to the bias's gradient.
void transform_gradient(const FilterGradient& g, const Blocks& blocks, int64_t block, Range columns, float* panels,
                        int64_t stride, float* of_bias) {
  const int64_t across = g.columns, down = g.axes[2].target_size * across, plane = blocks.plane(block);
  Vector totals[kPanelVectors] = {};
  blocks.for_each_patch(block, [&](int64_t, const Patch& patch) INLINED {
    const Value* corner = g.target_gradient + g.target_offset(patch.sample, plane, patch.y, patch.x);
    Vector* total = totals;
    for (int64_t column = columns.first; column < columns.end; column += kLanes, panels += kLanes) {
      Vector sums[4] = {};
      const Lanes lanes(columns.end - column);
      const auto summing = [&](auto read) INLINED {
        return [&sums, read](int y, int x) mutable INLINED {
          const Vector value = read(y, x);
          sums[y] += value;
          return value;
        };
      };
      const auto read_or_pad = [&](int y, int x) INLINED {
        return y < patch.height && x < patch.width ? lanes.load(corner + y * down + x * across + column) : splat(0);
      };
      const auto write = into_points(panels, stride);
      if (patch.height < 4 || patch.width < 4) transform<OutputToPoints>(summing(read_or_pad), write);
      else transform<OutputToPoints>(summing(columns_from<4>(corner + column, down, across, lanes)), write);
      *total++ += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
  });
  const Vector* total = totals;
  for (int64_t column = columns.first; column < columns.end; column += kLanes)
    store(of_bias + column, load(of_bias + column, columns.end - column) + *total++, columns.end - column);
}

void write_taps(const FilterGradient& g, int64_t tap_in_depth, Range channels, Range columns, const float* sums,
                int64_t stride, bool adds, float* of_filter) {
  const int64_t row_stride = g.columns, tap_stride = g.channels * row_stride;
  for (int64_t channel = channels.first; channel < channels.end; ++channel)
    for (int64_t column = columns.first; column < columns.end; column += kLanes, sums += kLanes) {
      float* to = of_filter + tap_in_depth * 9 * tap_stride + channel * row_stride + column;
      const Lanes lanes(columns.end - column);
      transform<PointsToFilter>(from_points(sums, stride), [&](int, int, Vector sum) INLINED {
        lanes.store(to, adds ? sum + lanes.load(to) : sum);
        step_by(to, tap_stride);
      });
    }
}

}  // namespace

void find_by_winograd(const Call& call, const FilterGradient& g) {
  if (has_wide_range(call, g)) return find_directly(call, g);
  const int64_t width = std::min<int64_t>(kPanelColumns, rounded_up(g.columns, kLanes));
  const int64_t slices = Inputs::slices(g), sum_stride = odd_lines(std::min<int64_t>(kLanes, g.channels) * width);
  const int64_t all_sums = pieces_in(g.columns, kPanelColumns) * slices;
  // If all sums fit into the cache, they gather many small blocks. Otherwise they are transformed into taps after each
  // block, so the blocks are larger.
  const bool are_kept = all_sums * kPoints * sum_stride <= kCachedSumFloats;
  const Blocks blocks(g, are_kept ? kFewPatches : kManyPatches);
  const Division division(call.threads, blocks.count(), g.columns, !are_kept);
  const int64_t parts = division.parts(), panel_stride = odd_lines(blocks.size() * width);
  const int64_t blocks_in_sum = are_kept ? kMostBlocksInSum : 1;
  const Workspace input_memory(Inputs::floats(g, blocks), parts), panels(kPoints * panel_stride, parts);
  const Workspace sum_memory((are_kept ? all_sums : 1) * kPoints * sum_stride, parts);
  const PartialSums of_filter(g.of_filter, g.patch_size() * g.columns, division.window_parts);
  const PartialSums of_bias(g.of_bias, g.columns, division.window_parts);

  for_each_part(call, parts, [&](int64_t part) {
    Inputs inputs(g, g.source, blocks, input_memory.of(part));
    const Range own_blocks = division.windows(part, blocks.count()), own_columns = division.columns(part, g.columns);
    const int64_t share = division.window_part(part), input_stride = inputs.point_stride();
    std::fill_n(of_bias.of(share) + own_columns.first, own_columns.size(), 0.0f);
    for (int64_t block = own_blocks.first; block < own_blocks.end; ++block) {
      inputs.move_to(block);
      const int64_t done = block - own_blocks.first, patches = blocks.patches(block).size();
      const bool continues_sum = done % blocks_in_sum > 0;
      const bool ends_sum = (done + 1) % blocks_in_sum == 0 || block + 1 == own_blocks.end;
      float* sums = sum_memory.of(part);
      for (int64_t column = own_columns.first; column < own_columns.end; column += kPanelColumns) {
        const Range columns = own_columns.piece_at(column, kPanelColumns);
        const int64_t padded = rounded_up(columns.size(), kLanes);
        transform_gradient(g, blocks, block, columns, panels.of(part), panel_stride, of_bias.of(share));
        for (int64_t slice = 0; slice < slices; ++slice, sums += are_kept ? kPoints * sum_stride : 0) {
          const Range channels = inputs.channels_of(slice);
          TransposedProduct<float> product{channels.size(), padded, patches, inputs.values_of(slice), kLanes,
                                           panels.of(part), sums, padded, continues_sum};
          Lookahead lookahead;
          if (!are_kept) {
            for (int64_t tap = inputs.tap_of(slice) * 9, end = tap + 9; tap < end; ++tap)
              lookahead.add(of_filter.of(share), (tap * g.channels + channels.first) * g.columns + column,
                            columns.size(), channels.size(), g.columns);
            if (Inputs::floats(g, blocks) > kCachedInputFloats)
              lookahead.add(inputs.values_of((slice + 1) % slices), 0, inputs.slice_stride());
          }
          if (are_kept && column == own_columns.first) {
            const Range sources = blocks.source_rows(block + 1), targets = blocks.target_rows(block + 1);
            const Range of_sources = share_of(sources.size(), slice, slices, kLineFloats);
            const Range of_targets = share_of(targets.size(), slice, slices, kLineFloats);
            lookahead.add(g.source, sources.first + of_sources.first, of_sources.size());
            lookahead.add(g.target_gradient, targets.first + of_targets.first, of_targets.size());
          }
          lookahead.spread_over(kPoints * product.steps());
          for (int point = 0; point < kPoints; ++point) {
            multiply_transposed(product, lookahead);
            product.left += input_stride, product.panel += panel_stride, product.result += sum_stride;
          }
          if (ends_sum)
            write_taps(g, inputs.tap_of(slice), channels, columns, sums, sum_stride, done >= blocks_in_sum,
                       of_filter.of(share));
        }
      }
    }
  });
  of_filter.add_up(call);
  of_bias.add_up(call);
}

}  // namespace hvdtrain::BUILD
