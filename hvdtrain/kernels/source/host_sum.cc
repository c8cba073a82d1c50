// These kernels sum over the ranks of one host through shared memory. Each rank adds up the blocks that it
// owns.
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstring>

#include "blocks.h"

namespace hvdtrain::BUILD {
namespace {

struct Barrier {
  static constexpr int kYieldsBeforeSleep = 200;
  std::atomic<uint32_t> arrived, generation;

  void wait(uint32_t ranks) {
    const uint32_t mine = generation;
    if (++arrived == ranks) {
      arrived = 0;
      ++generation;
      syscall(SYS_futex, &generation, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
    for (int turn = 0; generation == mine; ++turn) {
      if (turn < kYieldsBeforeSleep) sched_yield();
      else syscall(SYS_futex, &generation, FUTEX_WAIT, mine, nullptr, nullptr, 0);
    }
  }
};

// An addend is one step of the sum. It pushes one of a rank's vectors onto a stack, and then replaces the
// two top entries by their sum, `additions` times.
struct Addend {
  int64_t rank, vector, additions;
};

__attribute__((noinline)) void add(const float* one, const float* other, float* total, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] = one[i] + other[i];
}

}  // namespace

// Inputs: the blocks; the addends; the addresses of the arrays of this rank's vectors; and those of the
// barrier, the trays and the totals. A tray carries blocks from one rank to their owner. The trays are
// small, so that they stay in the cache.
KERNEL(sum_on_host) {
  const Blocks blocks(call);
  const Addend* terms = call.inputs[3].as<Addend>();
  const int64_t term_count = call.inputs[3].extent(0);
  const Array& own = call.inputs[4];
  const int64_t own_vectors = own.size / blocks.arrays;
  Barrier& barrier = *at_address<Barrier>(call.inputs[5], 0);
  float* trays = at_address<float>(call.inputs[5], 1);
  float* totals = at_address<float>(call.inputs[5], 2);

  auto own_values = [&](int64_t vector, const Block& block) {
    return at_address<const float>(own, vector * blocks.arrays + block.array) + block.start;
  };
  for (int64_t round = 0; round < blocks.rounds(); ++round) {
    // There are two sets of trays, since a rank fills the next round's while others still read this round's.
    auto tray = [&](int64_t vector, int64_t from, int64_t to, int64_t place) {
      const int64_t number = ((vector * 2 + round % 2) * blocks.ranks + from) * blocks.ranks + to;
      return trays + (number * blocks.run + place) * kBlock;
    };
    call.in_parallel(blocks.ranks * blocks.run, [&](int64_t first, int64_t end) {
      for (int64_t index = first; index < end; ++index) {
        const int64_t owner = index % blocks.ranks, place = index / blocks.ranks;
        const Block block = blocks.of(owner, round, place);
        if (owner == blocks.rank || !block.count) continue;
        for (int64_t vector = 0; vector < own_vectors; ++vector)
          std::memcpy(tray(vector, blocks.rank, owner, place), own_values(vector, block), 4 * block.count);
      }
    });
    barrier.wait(blocks.ranks);
    call.in_parallel(blocks.run, [&](int64_t first, int64_t end) {
      const TinyValues as_in_numpy(TinyValues::kKept);
      std::vector<const float*> stack;
      std::vector<float> partial_sums(term_count * kBlock);
      for (int64_t place = first; place < end; ++place) {
        const Block block = blocks.of(blocks.rank, round, place);
        if (!block.count) break;
        float* total = totals + block.number * kBlock;
        stack.clear();
        for (const Addend* term = terms; term < terms + term_count; ++term) {
          stack.push_back(term->rank == blocks.rank ? own_values(term->vector, block)
                                                    : tray(term->vector, term->rank, blocks.rank, place));
          for (int64_t addition = 0; addition < term->additions; ++addition) {
            const float* top = stack.back();
            stack.pop_back();
            float* sum = stack.size() == 1 ? total : &partial_sums[stack.size() * kBlock];
            add(stack.back(), top, sum, block.count);
            stack.back() = sum;
          }
        }
        if (stack[0] != total) std::memcpy(total, stack[0], 4 * block.count);
      }
    });
  }
  barrier.wait(blocks.ranks);
}

// Waits until all ranks of the host have arrived. Its input holds the barrier's address and the number of
// ranks.
KERNEL(wait_on_host) { at_address<Barrier>(call.inputs[0], 0)->wait(call.inputs[0].as<int64_t>()[1]); }

}  // namespace hvdtrain::BUILD
