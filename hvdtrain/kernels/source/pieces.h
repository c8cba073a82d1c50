// This file divides work into pieces, and provides the memory that the pieces work in.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "kernel.h"
#include "values.h"

#define INLINED __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace hvdtrain::BUILD {

constexpr int kLineFloats = 16;

inline int64_t pieces_in(int64_t count, int64_t piece) { return (count + piece - 1) / piece; }
inline int64_t rounded_up(int64_t count, int64_t unit) { return pieces_in(count, unit) * unit; }
// Returns the size that cuts `count` into the fewest pieces of about `most`, all nearly equal. The size is a
// multiple of `unit`.
inline int64_t even_piece(int64_t count, int64_t most, int64_t unit = 1) {
  return count ? rounded_up(pieces_in(count, pieces_in(count, most)), unit) : unit;
}

struct Range {
  int64_t first, end;

  int64_t size() const { return end - first; }
  Range piece_at(int64_t start, int64_t most) const { return {start, std::min(end, start + most)}; }
};

inline Range share_of(int64_t count, int64_t part, int64_t parts, int64_t unit = 1) {
  const int64_t units = pieces_in(count, unit);
  return {units * part / parts * unit, std::min(count, units * (part + 1) / parts * unit)};
}

template <typename Work>
void for_each_part(const Call& call, int64_t parts, const Work& work) {
  call.in_parallel(parts, [&](int64_t first, int64_t end) {
    for (int64_t part = first; part < end; ++part) work(part);
  });
}

// A workspace holds uninitialized floats for each of several parts. Each part starts on a cache line.
class Workspace {
 public:
  explicit Workspace(int64_t floats, int64_t parts = 1)
      : stride_(rounded_up(floats, kLineFloats)), memory_(new float[stride_ * parts + kLineFloats]) {}

  template <typename T = float>
  T* of(int64_t part) const {
    return reinterpret_cast<T*>(rounded_up(reinterpret_cast<intptr_t>(memory_.get()), 64) + 4 * part * stride_);
  }

 private:
  int64_t stride_;
  std::unique_ptr<float[]> memory_;
};

// This class gives each part of the work its own memory for a sum, so that the order of the additions is fixed.
class PartialSums {
 public:
  PartialSums(float* total, int64_t size, int64_t parts)
      : total_(total), size_(size), parts_(parts), others_(size, parts - 1) {}

  float* of(int64_t part) const { return part ? others_.of(part - 1) : total_; }

  void add_up(const Call& call) const {
    if (parts_ == 1) return;
    call.in_parallel(size_, [&](int64_t first, int64_t end) {
      for (int64_t part = 1; part < parts_; ++part) {
        const float* other = of(part);
        for (int64_t index = first; index < end; ++index) total_[index] += other[index];
      }
    });
  }

 private:
  float* total_;
  int64_t size_, parts_;
  Workspace others_;
};

// Advances a pointer, and hides its value from the compiler. That would otherwise work out dozens of addresses
// ahead of a loop, and have no registers for them.
template <typename T>
INLINED inline void step_by(T*& pointer, int64_t stride) {
  pointer += stride;
  asm("" : "+r"(pointer));
}

// This class loads and stores the first lanes of a vector. It works out their mask once for many uses.
class Lanes {
 public:
  INLINED explicit Lanes(int64_t count) : mask_(first_lanes(count)), are_all_(count >= kLanes) {}
#ifdef __AVX512F__
  INLINED Vector load(const float* from) const { return _mm512_maskz_loadu_ps(mask_, from); }
  INLINED void store(float* to, Vector value) const { _mm512_mask_storeu_ps(to, mask_, value); }
#ifdef BFLOAT16
  INLINED Vector load(const Value* from) const { return widened(_mm256_maskz_loadu_epi16(mask_, from)); }
  INLINED void store(Value* to, Vector value) const { _mm256_mask_storeu_epi16(to, mask_, narrowed(value)); }
#endif
#else
  INLINED Vector load(const float* from) const {
    return are_all_ ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, mask_);
  }
  INLINED void store(float* to, Vector value) const {
    are_all_ ? _mm256_storeu_ps(to, value) : _mm256_maskstore_ps(to, mask_, value);
  }
#endif

 private:
  decltype(first_lanes(0)) mask_;
  bool are_all_;
};

// Asks the cache for `base[offset]`. The address may be invalid, since a prefetch never faults.
template <typename T>
inline void prefetch(const T* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(base) + offset * sizeof(T)), 0, 2);
}

}  // namespace hvdtrain::BUILD
