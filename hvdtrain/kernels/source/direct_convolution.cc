// This file computes convolutions of any size and stride, as products of patches and the filter.
#include "window_cursor.h"

namespace hvdtrain::BUILD {
namespace {

constexpr int kMostRows = 8;  // Each row of a tile takes a register for its patch's address.
constexpr int64_t kMostDepth = 512;  // The depth counts terms.
constexpr int64_t kPackedFloats = 65536;
constexpr int64_t kMostWindows = 96 * kValuesIn<Term>;
constexpr int64_t kValuesInVector = kLanes * kValuesIn<Term>;
constexpr int64_t kFetchingStrips = 32;
// The stride is an odd number of cache lines, so that the patches spread over the cache's sets.
constexpr int64_t kPatchPiece = 96, kPatchStride = 112;

// This class copies the same piece of one patch after another. Along the width, a patch is contiguous in the source.
class PatchReader {
 public:
  PatchReader(const Windows& windows, const Value* source, Range piece)
      : w_(windows), source_(source), piece_(piece), run_(windows.axes[2].taps * windows.channels) {
    if (!piece.size()) return;
    const int64_t runs = piece.first / run_;
    z_ = runs / w_.axes[1].taps, y_ = runs % w_.axes[1].taps, start_ = piece.first % run_;
    offset_ = w_.source_offset(0, z_, y_, 0) + start_;
    is_in_one_run_ = start_ + piece.size() <= run_;
    is_of_whole_runs_ = start_ == 0 && piece.size() % run_ == 0 && w_.axes[0].taps == 1;
  }

  // Copies the piece of this window's patch, with zeros for padding. It may write up to a vector beyond the piece.
  void copy(const WindowCursor& window, Value* to) const {
    if (is_in_one_run_ && window.is_whole()) return copy_run(start_of(window), piece_.size(), to);
    if (is_of_whole_runs_ && window.is_whole()) return copy_runs(start_of(window), to);
    const Range *inside = window.inside, across = {inside[2].first * w_.channels, inside[2].end * w_.channels};
    if (!window.is_whole()) std::fill_n(to, piece_.size(), Value{});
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

  const Value* find_or_copy(const WindowCursor& window, Value* to) const {
    if (is_in_one_run_ && window.is_whole()) return start_of(window);
    copy(window, to);
    return to;
  }

  const Term* terms_of(const WindowCursor& window, Value* room) const {
    if (piece_.size() % kValuesIn<Term> == 0) return reinterpret_cast<const Term*>(find_or_copy(window, room));
    copy(window, room);
    room[piece_.size()] = Value{};
    return reinterpret_cast<const Term*>(room);
  }

 private:
  const Value* start_of(const WindowCursor& window) const { return source_ + window.source_offset + offset_; }

  INLINED static void copy_vector(const Value* from, int64_t count, Value* to) {
    store(reinterpret_cast<Term*>(to), terms_along<Term>(from, count));
  }

  INLINED static void copy_run(const Value* from, int64_t count, Value* to) {
    int64_t at = 0;
    for (; at + kValuesInVector <= count; at += kValuesInVector) copy_vector(from + at, kValuesInVector, to + at);
    if (at < count) copy_vector(from + at, count - at, to + at);
  }

  void copy_runs(const Value* from, Value* to) const {
    const int64_t run = run_, stride = w_.source_offset(0, 0, 1, 0);
    for (const Value* end = to + piece_.size(); to < end; to += run, from += stride) copy_run(from, run, to);
  }

  const Windows& w_;
  const Value* source_;
  Range piece_;
  int64_t run_, z_ = 0, y_ = 0, start_ = 0, offset_ = 0;
  bool is_in_one_run_ = false, is_of_whole_runs_ = false;
};

// A strip is a few windows, with one piece of each one's patch.
struct Strip {
  const Term* patches[kMostRows];
  int64_t offsets[kMostRows];  // These locate the windows' results in the target.
  int64_t depth;               // The depth counts terms.
  bool is_first, is_last;
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Strip& strip, const Term* panel, Range columns,
                                             const Target& target, Lookahead& lookahead) {
  const Term* patches[Rows];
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

void multiply_strip(const Strip& strip, int64_t rows, const Term* panels, Range columns, const Target& target,
                    Lookahead& lookahead) {
  for (int64_t column = columns.first; column < columns.end; column += kPanelColumns) {
    const Range of_panel = columns.piece_at(column, kPanelColumns);
    const Term* panel = panels + (column - columns.first) * strip.depth;
    as_constant<kPanelVectors>(pieces_in(of_panel.size(), kLanes), [&](auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      as_constant<std::min(kMostRows, most_rows(kVectors))>(rows, [&](auto height) {
        multiply_tile<decltype(height)::value, kVectors>(strip, panel, of_panel, target, lookahead);
      });
    });
  }
}

// A block is the piece of the filter that is packed at one time.
struct Block {
  Range rows, columns;
};

void pack_block(const Convolution& c, Block block, Term* panels) {
  const auto [piece, columns] = block;
  const bool terms_span_taps = c.channels % kValuesIn<Term>;
  const Workspace unpaired(terms_span_taps ? piece.size() * kPanelColumns : 0);
  for (int64_t column = columns.first; column < columns.end; column += kPanelColumns) {
    const Range of_panel = columns.piece_at(column, kPanelColumns);
    Term* panel = panels + (column - columns.first) * terms_in<Term>(piece.size());
    if (!terms_span_taps) {
      c.pack_filter(piece, of_panel, panel);
      continue;
    }
    c.pack_filter(piece, of_panel, unpaired.of(0));
    pack_panel(unpaired.of(0), rounded_up(of_panel.size(), kLanes), piece.size(), of_panel.size(), panel);
  }
}

void convolve_block(const Convolution& c, Range windows, Block block, Block next, const Term* panels, Value* patches) {
  const auto [piece, columns] = block;
  const int64_t terms = terms_in<Term>(piece.size());
  const int64_t between_patches = rounded_up(piece.size(), kValuesInVector) + kValuesInVector;
  const int64_t vectors = std::min<int64_t>(kPanelVectors, pieces_in(columns.size(), kLanes));
  const int64_t height = std::min(kMostRows, most_rows(vectors));
  const int64_t steps = pieces_in(columns.size(), kPanelColumns) * pieces_in(terms, Lookahead::kDepthPerStep);
  const int64_t source_stride = c.axes[2].source_step * c.channels, target_stride = c.axes[2].target_step * c.columns;
  // The last strips fetch the next block of the filter, a few rows or columns each.
  Range& unfetched = c.filter_is_transposed ? next.columns : next.rows;
  const int64_t strips = pieces_in(windows.size(), height), fetching = std::min(strips, kFetchingStrips);
  const int64_t fetched_at_once = pieces_in(unfetched.size(), fetching);
  Strip strip{{}, {}, terms, piece.first == 0, piece.end == c.patch_size()};
  const PatchReader reader(c, c.source, piece);
  WindowCursor window(c, windows.first);
  for (int64_t first = windows.first; first < windows.end; first += height) {
    const int64_t rows = std::min(height, windows.end - first);
    for (int64_t row = 0; row < rows; ++row, window.advance()) {
      strip.patches[row] = reader.terms_of(window, patches + row * between_patches);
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

// Packs the target's gradient at these windows into panels, and adds it to the bias's gradient.
void pack_gradient(const FilterGradient& g, Range windows, Range columns, Term* panels, float* of_bias) {
  const int64_t terms = terms_in<Term>(windows.size());
  for (int64_t column = columns.first; column < columns.end; column += kPanelColumns) {
    const int64_t count = columns.piece_at(column, kPanelColumns).size();
    Term* panel = panels + (column - columns.first) * terms;
    pack_panel(g.target_gradient + windows.first * g.columns + column, g.columns, windows.size(), count, panel);
    add_column_sums(panel, terms, count, of_bias + column);
  }
}

// Copies a piece of each window's patch into rows of terms. A row holds one window in float32, and two in bfloat16.
void copy_patches(const PatchReader& reader, WindowCursor window, int64_t windows, int64_t size, Term* to) {
  for (; windows > 0; windows -= kValuesIn<Term>, to += kPatchStride, window.advance()) {
    if constexpr (kValuesAreFloats) {
      reader.copy(window, reinterpret_cast<Value*>(to));
    } else {
      alignas(64) Value room[2][kPatchPiece + kValuesInVector];
      const Value* first = reader.find_or_copy(window, room[0]);
      window.advance();
      const Value* second = windows > 1 ? reader.find_or_copy(window, room[1]) : nullptr;
      for (int64_t at = 0; at < size; at += kLanes)
        store(to + at, terms_across<Term>(first + at, second ? second + at : nullptr, size - at));
    }
  }
}

void add_filter_gradient(const FilterGradient& g, Range windows, Range columns, bool adds, const Term* panels,
                         Term* patches, float* of_filter) {
  const int64_t terms = terms_in<Term>(windows.size());
  const WindowCursor first(g, windows.first);
  const int64_t run = g.axes[2].taps * g.channels, source_end = WindowCursor(g, windows.end).source_offset;
  const int64_t height = run <= kPatchPiece ? kPatchPiece / run * run : kPatchPiece;
  const int64_t fetched_at_once = pieces_in(windows.size(), pieces_in(g.patch_size(), height));
  for (int64_t row = 0, fetched = 0; row < g.patch_size(); row += height, fetched += fetched_at_once) {
    const Range piece = Range{0, g.patch_size()}.piece_at(row, height);
    copy_patches(PatchReader(g, g.source, piece), first, windows.size(), piece.size(), patches);
    const auto product_at = [&](int64_t column) {
      return TransposedProduct<Term>{piece.size(), columns.piece_at(column, kPanelColumns).size(), terms, patches,
                                     kPatchStride, panels + (column - columns.first) * terms,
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

void convolve_directly(const Call& call, const Convolution& c) { convolve_directly(call, c, {{0, c.count()}}); }

void convolve_directly(const Call& call, const Convolution& given, const std::vector<Range>& runs) {
  Convolution c = given;
  const int64_t terms = even_piece(terms_in<Term>(c.patch_size()), kMostDepth, kLanes);
  const int64_t depth = terms * kValuesIn<Term>, width = columns_to_pack(terms);
  const Division division(call.threads, pieces_in(c.count(), 48), c.columns, c.columns > c.count());
  const Workspace panels(terms * width, division.parts()), patches(kMostRows * (terms + kLanes), division.parts());
  const Workspace unfinished(kValuesAreFloats || depth >= c.patch_size() ? 0 : c.target_offset(c.samples, 0, 0, 0));
  c.target.unfinished = kValuesAreFloats ? reinterpret_cast<float*>(c.target.values) : unfinished.of(0);
  for_each_part(call, division.parts(), [&](int64_t part) {
    const Range columns = division.columns(part, c.columns), patch{0, c.patch_size()};
    const Range own = division.windows(part, c.count());
    for (int64_t column = columns.first; column < columns.end; column += width)
      // The loop runs at least once, since windows without taps must be written too.
      for (int64_t at = 0; at == 0 || at < patch.end; at += depth) {
        const auto block_at = [&](int64_t row, int64_t first) {
          return Block{patch.piece_at(row, depth), columns.piece_at(std::min(first, columns.end), width)};
        };
        const Block next = at + depth < patch.end ? block_at(at + depth, column) : block_at(0, column + width);
        pack_block(c, block_at(at, column), panels.of<Term>(part));
        for (const Range& run : runs) {
          const Range windows{std::max(run.first, own.first), std::min(run.end, own.end)};
          if (windows.size() <= 0) continue;
          convolve_block(c, windows, block_at(at, column), &run == &runs.back() ? next : Block{},
                         panels.of<Term>(part), patches.of<Value>(part));
        }
      }
  });
}

void find_directly(const Call& call, const FilterGradient& g) {
  const Division division(call.threads, pieces_in(g.count(), kMostWindows), g.columns, g.columns > g.count() / 8);
  const PartialSums of_filter(g.of_filter, g.patch_size() * g.columns, division.window_parts);
  const PartialSums of_bias(g.of_bias, g.columns, division.window_parts);
  const Workspace panels(kPackedFloats, division.parts());
  const Workspace patches(terms_in<Term>(kMostWindows) * kPatchStride, division.parts());
  for_each_part(call, division.parts(), [&](int64_t part) {
    const Range windows = division.windows(part, g.count()), columns = division.columns(part, g.columns);
    const int64_t depth = even_piece(windows.size(), kMostWindows, kValuesIn<Term>), sum = division.window_part(part);
    const int64_t width = even_piece(columns.size(), columns_to_pack(terms_in<Term>(depth)), kPanelColumns);
    std::fill_n(of_bias.of(sum) + columns.first, columns.size(), 0.0f);
    for (int64_t column = columns.first; column < columns.end; column += width)
      for (int64_t first = windows.first; first < windows.end; first += depth) {
        const Range some = windows.piece_at(first, depth), block = columns.piece_at(column, width);
        pack_gradient(g, some, block, panels.of<Term>(part), of_bias.of(sum));
        add_filter_gradient(g, some, block, first > windows.first, panels.of<Term>(part), patches.of<Term>(part),
                            of_filter.of(sum));
      }
  });
  of_filter.add_up(call);
  of_bias.add_up(call);
}

}  // namespace hvdtrain::BUILD
