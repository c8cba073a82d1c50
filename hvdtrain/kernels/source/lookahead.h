// A Lookahead prefetches the data that is needed next bit by bit, so that the waiting hides behind the arithmetic.
#pragma once

#include "pieces.h"

namespace hvdtrain::BUILD {

class Lookahead {
 public:
  static constexpr int kDepthPerStep = 16;  // A product calls step() once for this many rows of a panel.

  // Queues `rows` rows of `count` elements for prefetching. The addresses may be invalid. Regions beyond the first
  // kMostRegions are ignored.
  template <typename T>
  void add(const T* base, int64_t offset, int64_t count, int64_t rows = 1, int64_t stride = 0) {
    constexpr int64_t kSize = sizeof(T);
    if (!base || count <= 0 || rows <= 0 || count_ == kMostRegions) return;
    regions_[count_++] = {reinterpret_cast<intptr_t>(base) + kSize * offset, kSize * count, rows, kSize * stride};
    lines_ += rows * pieces_in(kSize * count, 64);
  }

  // Sets how many cache lines each step fetches. It caps that, since too many at once would stall the products.
  void spread_over(int64_t steps) { rate_ = std::min<int64_t>(pieces_in(lines_, std::max<int64_t>(steps, 1)), 12); }

  INLINED void step() {
    if (!rate_) return;
    intptr_t address = address_;
    for (int64_t left = rate_; left > 0; --left, address += 64) {
      if (address >= row_end_) {
        if (current_ == count_) return void(rate_ = 0);
        Region& region = regions_[current_];
        address = region.first, row_end_ = address + region.bytes;
        region.first += region.stride;
        current_ += --region.rows == 0;
      }
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
    address_ = address;
  }

 private:
  static constexpr int kMostRegions = 20;
  struct Region {
    intptr_t first, bytes, rows, stride;
  };

  Region regions_[kMostRegions];
  int64_t count_ = 0, current_ = 0, lines_ = 0, rate_ = 0;
  intptr_t address_ = 0, row_end_ = 0;
};

}  // namespace hvdtrain::BUILD
