// This file is the C++ side of kernels/blocks.py, which explains the blocks and who owns them.
#pragma once

#include <algorithm>

#include "kernel.h"
#include "values.h"

namespace hvdtrain::BUILD {

constexpr int64_t kBlock = 1024;

struct Block {
  int64_t number, array;
  // These locate the block's floats within its array. The count is 0 beyond the last block.
  int64_t start, count;
};

// This struct reads the layout of the blocks from a kernel's first three inputs.
struct Blocks {
  int64_t rank, ranks, run;
  int64_t arrays;
  const int64_t* first_block;  // It has an entry for each array, and then the number of all blocks.
  const int64_t* sizes;

  explicit Blocks(const Call& call)
      : rank(call.inputs[0].as<int64_t>()[0]),
        ranks(call.inputs[0].as<int64_t>()[1]),
        run(call.inputs[0].as<int64_t>()[2]),
        arrays(call.inputs[2].size),
        first_block(call.inputs[1].as<int64_t>()),
        sizes(call.inputs[2].as<int64_t>()) {}

  int64_t rounds() const { return (first_block[arrays] + run * ranks - 1) / (run * ranks); }

  Block of(int64_t owner, int64_t round, int64_t place) const {
    const int64_t number = (round * ranks + owner) * run + place;
    if (number >= first_block[arrays]) return {number, 0, 0, 0};
    const int64_t array = std::upper_bound(first_block, first_block + arrays, number) - first_block - 1;
    const int64_t start = (number - first_block[array]) * kBlock;
    return {number, array, start, std::min(kBlock, sizes[array] - start)};
  }

  template <typename Work>
  void for_each_own(const Call& call, Work work) const {
    call.in_parallel(rounds() * run, [&](int64_t first, int64_t end) {
      for (int64_t index = first; index < end; ++index)
        if (const Block block = of(rank, index / run, index % run); block.count) work(block);
    });
  }
};

// While it lives, this object sets whether the thread treats denormal floats as zeros. Threads differ
// in the setting that they start with.
class TinyValues {
 public:
  enum Kind { kKept = 0, kFlushed = 0x8040 };
  explicit TinyValues(Kind kind) : before_(_mm_getcsr()) { _mm_setcsr((before_ & ~kFlushed) | kind); }
  ~TinyValues() { _mm_setcsr(before_); }

 private:
  unsigned before_;
};

template <typename T>
T* at_address(const Array& addresses, int64_t index) {
  return reinterpret_cast<T*>(addresses.as<int64_t>()[index]);
}

}  // namespace hvdtrain::BUILD
