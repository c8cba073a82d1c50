// Convolutions of any size and stride, as products of patches and the filter.
#include "window_cursor.h"

namespace hvdtrain {
namespace {

constexpr int kMostRows = 8;  // Each takes a register for its address.
constexpr int64_t kMostDepth = 512;
constexpr int64_t kPackedFloats = 65536;
constexpr int64_t kMostWindows = 128;
constexpr int64_t kPatchPiece = 96, kPatchStride = 112;  // An odd number of lines spreads over the cache's sets.

// Copies the same piece of one patch after another. Along the width, a patch is contiguous in the source.
class PatchReader {
 public:
  PatchReader(const Windows& windows, const float* source, Range piece)
      : w_(windows), source_(source), piece_(piece), run_(windows.axes[2].taps * windows.channels) {
    if (!piece.size()) return;
    const int64_t runs = piece.first / run_;
    z_ = runs / w_.axes[1].taps, y_ = runs % w_.axes[1].taps, start_ = piece.first % run_;
  }

  // It may write up to a vector beyond the piece.
  void copy(const WindowCursor& window, float* to) const {
    const Range *inside = window.inside, across = {inside[2].first * w_.channels, inside[2].end * w_.channels};
    if (!window.is_whole()) std::fill_n(to, piece_.size(), 0.0f);
    for (int64_t z = z_, y = y_, start = start_, left = piece_.size(); left > 0; start = 0) {
      const int64_t count = std::min(left, run_ - start);
      if (z >= inside[0].first && z < inside[0].end && y >= inside[1].first && y < inside[1].end) {
        const int64_t offset = window.source_offset + w_.source_offset(0, z, y, 0);
        const int64_t end = std::min(start + count, across.end);
        const float* source = source_;
        for (int64_t at = std::max(start, across.first); at < end; at += kLanes)
          store(to + at - start, load(source + offset + at, end - at));
      }
      to += count, left -= count;
      if (++y == w_.axes[1].taps) y = 0, ++z;
    }
  }

  const float* find_or_copy(const WindowCursor& window, float* to) const {
    if (start_ + piece_.size() <= run_ && piece_.size() && window.is_whole())
      return source_ + window.source_offset + w_.source_offset(0, z_, y_, 0) + start_;
    copy(window, to);
    return to;
  }

 private:
  const Windows& w_;
  const float* source_;
  Range piece_;
  int64_t run_, z_ = 0, y_ = 0, start_ = 0;
};

// A few windows, and one piece of their patches.
struct Strip {
  const float* patches[kMostRows];
  int64_t offsets[kMostRows];  // In the target.
  int64_t depth;
  bool begins, finishes;
  int64_t to_next_patches, to_next_targets;  // About where the following strip's are.
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Strip& strip, const float* panel, Range columns,
                                             const Target& shared_target, Range to_fetch) {
  const float* patches[Rows];
  UNROLLED for (int row = 0; row < Rows; ++row) patches[row] = strip.patches[row];
  Tile<Rows, Vectors> tile;
  // The next strip is fetched a row at a time, since a burst of prefetches stalls.
  const int64_t between_fetches = rounded_up(pieces_in(strip.depth, Rows), 2);
#pragma GCC unroll 1
  for (int row = 0; row < Rows; ++row) {
    UNROLLED for (int column = 0; column < Vectors * kLanes; column += kLineFloats)
      shared_target.prefetch_at(strip.offsets[row] + strip.to_next_targets + columns.first + column);
    for (int64_t at = to_fetch.first; at < to_fetch.end; at += kLineFloats)
      prefetch(strip.patches[row], strip.to_next_patches + at);
    tile.add_products([&](int of_row, int64_t k) INLINED { return patches[of_row][k]; },
                      Range{0, strip.depth}.piece_at(row * between_fetches, between_fetches), panel);
  }
  const Target target = shared_target;  // Stores could change the original, for all that the compiler knows.
  const bool begins = strip.begins, finishes = strip.finishes;
  tile.each([&](int row, int in_panel, Vector& sum) INLINED {
    const int64_t offset = strip.offsets[row], column = columns.first + in_panel;
    const int64_t count = in_panel + kLanes < Vectors * kLanes ? kLanes : columns.end - column;
    float* to = target.values + offset + column;
    const Vector total = begins ? target.begun(sum, offset, column, count) : sum + load(to, count);
    store(to, finishes ? target.finished(total, offset, column, count) : total, count);
  });
}

void multiply_strip(const Strip& strip, int64_t rows, const float* panels, Range columns, const Target& target) {
  const int64_t fetched = rounded_up(pieces_in(strip.depth, pieces_in(columns.size(), kPanelColumns)), kLineFloats);
  for (int64_t column = columns.first, at = 0; column < columns.end; column += kPanelColumns, at += fetched) {
    const Range of_panel = columns.piece_at(column, kPanelColumns);
    const float* panel = panels + (column - columns.first) * strip.depth;
    as_constant<kPanelVectors>(pieces_in(of_panel.size(), kLanes), [&](auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      as_constant<std::min(kMostRows, most_rows(kVectors))>(rows, [&](auto height) {
        multiply_tile<decltype(height)::value, kVectors>(strip, panel, of_panel, target,
                                                         Range{0, strip.depth}.piece_at(at, fetched));
      });
    });
  }
}

void convolve_block(const Convolution& c, Range windows, Range piece, Range columns, float* panels, float* patches) {
  for (int64_t column = columns.first; column < columns.end; column += kPanelColumns)
    c.pack_filter(piece, columns.piece_at(column, kPanelColumns), panels + (column - columns.first) * piece.size());
  const int64_t vectors = std::min<int64_t>(kPanelVectors, pieces_in(columns.size(), kLanes));
  const int64_t height = std::min(kMostRows, most_rows(vectors));
  Strip strip{{}, {}, piece.size(), piece.first == 0, piece.end == c.patch_size(),
              height * c.axes[2].source_step * c.channels, height * c.axes[2].target_step * c.columns};
  const PatchReader reader(c, c.source, piece);
  WindowCursor window(c, windows.first);
  for (int64_t first = windows.first; first < windows.end; first += height) {
    const int64_t rows = std::min(height, windows.end - first);
    for (int64_t row = 0; row < rows; ++row, window.advance()) {
      strip.patches[row] = reader.find_or_copy(window, patches + row * (rounded_up(piece.size(), kLanes) + kLanes));
      strip.offsets[row] = window.target_offset;
    }
    multiply_strip(strip, rows, panels, columns, c.target);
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
  const int64_t tiles = pieces_in(g.patch_size(), 6) * pieces_in(columns.size(), kPanelColumns);
  const WindowCursor first(g, windows.first);
  const int64_t source_begin = first.source_offset, source_end = WindowCursor(g, windows.end).source_offset;
  // What is too large would push the panels out of the cache.
  const auto if_small = [](int64_t floats) { return floats <= kPackedFloats ? floats : 0; };
  Lookahead next_source(g.source, source_end, if_small(source_end - source_begin), tiles * windows.size());
  Lookahead next_gradient(g.target_gradient, windows.end * g.columns, if_small(windows.size() * g.columns),
                          tiles * windows.size());
  for (int64_t row = 0; row < g.patch_size(); row += kPatchPiece) {
    const Range piece = Range{0, g.patch_size()}.piece_at(row, kPatchPiece);
    const PatchReader reader(g, g.source, piece);
    WindowCursor window = first;
    for (int64_t index = 0; index < windows.size(); ++index, window.advance())
      reader.copy(window, patches + index * kPatchStride);
    for (int64_t column = columns.first; column < columns.end; column += kPanelColumns)
      multiply_transposed({piece.size(), columns.piece_at(column, kPanelColumns).size(), windows.size(), patches,
                           kPatchStride, panels + (column - columns.first) * windows.size(),
                           of_filter + row * g.columns + column, g.columns, adds},
                          next_source, next_gradient);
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
      for (int64_t at = 0; at == 0 || at < patch.end; at += depth)  // A target without taps is written too.
        convolve_block(c, division.windows(part, c.count()), patch.piece_at(at, depth),
                       columns.piece_at(column, width), panels.of(part), patches.of(part));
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
