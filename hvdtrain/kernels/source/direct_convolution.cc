// Convolutions of any size and stride, as products of patches and the filter.
#include "window_cursor.h"

namespace hvdtrain {
namespace {

constexpr int kMostRows = 8;  // Each takes a register for its address.
constexpr int64_t kMostDepth = 512;
constexpr int64_t kPackedFloats = 65536;
constexpr int64_t kMostWindows = 96;
constexpr int64_t kFetchingStrips = 32;
constexpr int64_t kPatchPiece = 96, kPatchStride = 112;  // An odd number of lines spreads over the cache's sets.

// Copies the same piece of one patch after another. Along the width, a patch is contiguous in the source.
class PatchReader {
 public:
  PatchReader(const Windows& windows, const float* source, Range piece)
      : w_(windows), source_(source), piece_(piece), run_(windows.axes[2].taps * windows.channels) {
    if (!piece.size()) return;
    const int64_t runs = piece.first / run_;
    z_ = runs / w_.axes[1].taps, y_ = runs % w_.axes[1].taps, start_ = piece.first % run_;
    offset_ = w_.source_offset(0, z_, y_, 0) + start_;
    is_in_one_run_ = start_ + piece.size() <= run_;
    is_of_whole_runs_ = start_ == 0 && piece.size() % run_ == 0 && w_.axes[0].taps == 1;
  }

  // It may write up to a vector beyond the piece.
  void copy(const WindowCursor& window, float* to) const {
    if (is_in_one_run_ && window.is_whole()) return copy_run(start_of(window), piece_.size(), to);
    if (is_of_whole_runs_ && window.is_whole()) return copy_runs(start_of(window), to);
    const Range *inside = window.inside, across = {inside[2].first * w_.channels, inside[2].end * w_.channels};
    if (!window.is_whole()) std::fill_n(to, piece_.size(), 0.0f);
    for (int64_t z = z_, y = y_, start = start_, left = piece_.size(); left > 0; start = 0) {
      const int64_t count = std::min(left, run_ - start);
      if (z >= inside[0].first && z < inside[0].end && y >= inside[1].first && y < inside[1].end) {
        const int64_t offset = window.source_offset + w_.source_offset(0, z, y, 0);
        const int64_t end = std::min(start + count, across.end);
        const int64_t first = std::max(start, across.first);
        copy_run(source_ + offset + first, end - first, to + first - start);
      }
      to += count, left -= count;
      if (++y == w_.axes[1].taps) y = 0, ++z;
    }
  }

  const float* find_or_copy(const WindowCursor& window, float* to) const {
    if (is_in_one_run_ && window.is_whole()) return start_of(window);
    copy(window, to);
    return to;
  }

 private:
  const float* start_of(const WindowCursor& window) const { return source_ + window.source_offset + offset_; }

  INLINED static void copy_run(const float* from, int64_t count, float* to) {
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at));
    if (at < count) store(to + at, load(from + at, count - at));
  }

  void copy_runs(const float* from, float* to) const {
    const int64_t run = run_, whole = (run - 1) / kLanes * kLanes, stride = w_.source_offset(0, 0, 1, 0);
    const Lanes in_last(run - whole);
    for (const float* end = to + piece_.size(); to < end; to += run, from += stride) {
      for (int64_t at = 0; at < whole; at += kLanes) store(to + at, load(from + at));
      store(to + whole, in_last.load(from + whole));
    }
  }

  const Windows& w_;
  const float* source_;
  Range piece_;
  int64_t run_, z_ = 0, y_ = 0, start_ = 0, offset_ = 0;
  bool is_in_one_run_ = false, is_of_whole_runs_ = false;
};

// A few windows, and one piece of their patches.
struct Strip {
  const float* patches[kMostRows];
  int64_t offsets[kMostRows];  // In the target.
  int64_t depth;
  bool is_first, is_last;
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Strip& strip, const float* panel, Range columns,
                                             const Target& target, Lookahead& lookahead) {
  const float* patches[Rows];
  UNROLLED for (int row = 0; row < Rows; ++row) patches[row] = strip.patches[row];
  Tile<Rows, Vectors> tile;
  for (int64_t k = 0; k < strip.depth;) {
    lookahead.step();
    for (const int64_t end = std::min(strip.depth, k + Lookahead::kDepthPerStep); k != end; ++k)
      tile.add_products([&](int row) INLINED { return patches[row][k]; }, panel);
  }
  const Lanes in_last = last_lanes_of(columns.size());
  const auto each = [&](auto* array, const auto& visit) INLINED {
    step_by(array, columns.first);
    tile.each_at([array, offset = strip.offsets]() mutable INLINED { return array + *offset++; }, in_last, visit);
  };
  const auto each_bias = [&](const auto& visit) INLINED {
    tile.each_at([&]() INLINED { return target.bias + columns.first; }, in_last, visit);
  };
  target.put(each, each_bias, strip.is_first, strip.is_last);
}

void multiply_strip(const Strip& strip, int64_t rows, const float* panels, Range columns, const Target& target,
                    Lookahead& lookahead) {
  for (int64_t column = columns.first; column < columns.end; column += kPanelColumns) {
    const Range of_panel = columns.piece_at(column, kPanelColumns);
    const float* panel = panels + (column - columns.first) * strip.depth;
    as_constant<kPanelVectors>(pieces_in(of_panel.size(), kLanes), [&](auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      as_constant<std::min(kMostRows, most_rows(kVectors))>(rows, [&](auto height) {
        multiply_tile<decltype(height)::value, kVectors>(strip, panel, of_panel, target, lookahead);
      });
    });
  }
}

// A piece of the filter that is packed at one time.
struct Block {
  Range rows, columns;
};

void convolve_block(const Convolution& c, Range windows, Block block, Block next, float* panels, float* patches) {
  const auto [piece, columns] = block;
  for (int64_t column = columns.first; column < columns.end; column += kPanelColumns)
    c.pack_filter(piece, columns.piece_at(column, kPanelColumns), panels + (column - columns.first) * piece.size());
  const int64_t vectors = std::min<int64_t>(kPanelVectors, pieces_in(columns.size(), kLanes));
  const int64_t height = std::min(kMostRows, most_rows(vectors));
  const int64_t steps = pieces_in(columns.size(), kPanelColumns) * pieces_in(piece.size(), Lookahead::kDepthPerStep);
  const int64_t source_stride = c.axes[2].source_step * c.channels, target_stride = c.axes[2].target_step * c.columns;
  // The last strips fetch the next block of the filter, a few rows or columns each.
  Range& unfetched = c.filter_is_transposed ? next.columns : next.rows;
  const int64_t strips = pieces_in(windows.size(), height), fetching = std::min(strips, kFetchingStrips);
  const int64_t fetched_at_once = pieces_in(unfetched.size(), fetching);
  Strip strip{{}, {}, piece.size(), piece.first == 0, piece.end == c.patch_size()};
  const PatchReader reader(c, c.source, piece);
  WindowCursor window(c, windows.first);
  for (int64_t first = windows.first; first < windows.end; first += height) {
    const int64_t rows = std::min(height, windows.end - first);
    for (int64_t row = 0; row < rows; ++row, window.advance()) {
      strip.patches[row] = reader.find_or_copy(window, patches + row * (rounded_up(piece.size(), kLanes) + kLanes));
      strip.offsets[row] = window.target_offset;
    }
    Lookahead lookahead;
    if (c.taps() == 1) lookahead.add(c.source, window.source_offset + piece.first, piece.size(), height, source_stride);
    c.target.expect(lookahead, window.target_offset + columns.first, columns.size(), height, target_stride);
    if (windows.end - first <= fetching * height && unfetched.size() > 0) {
      const Range some = unfetched.piece_at(unfetched.first, fetched_at_once);
      c.filter_is_transposed ? c.expect_filter(lookahead, next.rows, some)
                             : c.expect_filter(lookahead, some, next.columns);
      unfetched.first = some.end;
    }
    lookahead.spread_over(steps);
    multiply_strip(strip, rows, panels, columns, c.target, lookahead);
  }
}

// Packs the gradient of these windows into panels, and adds it to the bias's.
void pack_gradient(const FilterGradient& g, Range windows, Range columns, float* panels, float* of_bias) {
  for (int64_t column = columns.first; column < columns.end; column += kPanelColumns) {
    const int64_t count = columns.piece_at(column, kPanelColumns).size(), width = rounded_up(count, kLanes);
    float* panel = panels + (column - columns.first) * windows.size();
    const float* from = g.target_gradient + windows.first * g.columns + column;
    as_constant<kPanelVectors>(width / kLanes, [&, stride = g.columns](auto vectors) {
      Tile<1, decltype(vectors)::value> total;
      for (int64_t row = windows.size(); row > 0; --row, from += stride, panel += width)
        total.each([&](int, int at, Vector& sum) INLINED {
          const Vector value = load(from + at, count - at);
          store(panel + at, value);
          sum += value;
        });
      total.each([&](int, int at, Vector& sum) INLINED {
        store(of_bias + column + at, load(of_bias + column + at, count - at) + sum, count - at);
      });
    });
  }
}

void add_filter_gradient(const FilterGradient& g, Range windows, Range columns, bool adds, const float* panels,
                         float* patches, float* of_filter) {
  const WindowCursor first(g, windows.first);
  const int64_t run = g.axes[2].taps * g.channels, source_end = WindowCursor(g, windows.end).source_offset;
  const int64_t height = run <= kPatchPiece ? kPatchPiece / run * run : kPatchPiece;
  const int64_t fetched_at_once = pieces_in(windows.size(), pieces_in(g.patch_size(), height));
  for (int64_t row = 0, fetched = 0; row < g.patch_size(); row += height, fetched += fetched_at_once) {
    const Range piece = Range{0, g.patch_size()}.piece_at(row, height);
    const PatchReader reader(g, g.source, piece);
    WindowCursor window = first;
    for (int64_t index = 0; index < windows.size(); ++index, window.advance())
      reader.copy(window, patches + index * kPatchStride);
    const auto product_at = [&](int64_t column) {
      return TransposedProduct{piece.size(), columns.piece_at(column, kPanelColumns).size(), windows.size(), patches,
                               kPatchStride, panels + (column - columns.first) * windows.size(),
                               of_filter + row * g.columns + column, g.columns, adds};
    };
    Lookahead lookahead;
    const bool is_last = piece.end == g.patch_size();
    if (g.patch_size() * columns.size() > kPackedFloats || !adds)
      lookahead.add(of_filter, (is_last ? 0 : piece.end) * g.columns + columns.first, columns.size(), height,
                    g.columns);
    if (g.taps() == 1)
      lookahead.add(g.source, is_last ? source_end : first.source_offset + piece.end, std::min(height, g.channels),
                    windows.size(), g.axes[2].source_step * g.channels);
    lookahead.add(g.target_gradient, (windows.end + fetched) * g.columns + columns.first, columns.size(),
                  fetched_at_once, g.columns);
    lookahead.spread_over(product_at(columns.first).steps() * pieces_in(columns.size(), kPanelColumns));
    for (int64_t column = columns.first; column < columns.end; column += kPanelColumns)
      multiply_transposed(product_at(column), lookahead);
  }
}

int64_t columns_to_pack(int64_t depth) { return kPackedFloats / depth / kPanelColumns * kPanelColumns; }

}  // namespace

void convolve_directly(const Call& call, const Convolution& c) {
  const int64_t depth = even_piece(c.patch_size(), kMostDepth, kLanes), width = columns_to_pack(depth);
  const Division division(call.threads, pieces_in(c.count(), 48), c.columns, c.columns > c.count());
  const Workspace panels(depth * width, division.parts()), patches(kMostRows * (depth + kLanes), division.parts());
  for_each_part(call, division.parts(), [&](int64_t part) {
    const Range columns = division.columns(part, c.columns), patch{0, c.patch_size()};
    for (int64_t column = columns.first; column < columns.end; column += width)
      for (int64_t at = 0; at == 0 || at < patch.end; at += depth) {  // A target without taps is written too.
        const auto block_at = [&](int64_t row, int64_t first) {
          return Block{patch.piece_at(row, depth), columns.piece_at(std::min(first, columns.end), width)};
        };
        const Block next = at + depth < patch.end ? block_at(at + depth, column) : block_at(0, column + width);
        convolve_block(c, division.windows(part, c.count()), block_at(at, column), next, panels.of(part),
                       patches.of(part));
      }
  });
}

void find_directly(const Call& call, const FilterGradient& g) {
  const Division division(call.threads, pieces_in(g.count(), kMostWindows), g.columns, g.columns > g.count() / 8);
  const PartialSums of_filter(g.of_filter, g.patch_size() * g.columns, division.window_parts);
  const PartialSums of_bias(g.of_bias, g.columns, division.window_parts);
  const Workspace panels(kPackedFloats, division.parts()), patches(kMostWindows * kPatchStride, division.parts());
  for_each_part(call, division.parts(), [&](int64_t part) {
    const Range windows = division.windows(part, g.count()), columns = division.columns(part, g.columns);
    const int64_t depth = even_piece(windows.size(), kMostWindows), sum = division.window_part(part);
    const int64_t width = even_piece(columns.size(), columns_to_pack(depth), kPanelColumns);
    std::fill_n(of_bias.of(sum) + columns.first, columns.size(), 0.0f);
    for (int64_t column = columns.first; column < columns.end; column += width)
      for (int64_t first = windows.first; first < windows.end; first += depth) {
        const Range some = windows.piece_at(first, depth), block = columns.piece_at(column, width);
        pack_gradient(g, some, block, panels.of(part), of_bias.of(sum));
        add_filter_gradient(g, some, block, first > windows.first, panels.of(part), patches.of(part),
                            of_filter.of(sum));
      }
  });
  of_filter.add_up(call);
  of_bias.add_up(call);
}

}  // namespace hvdtrain
