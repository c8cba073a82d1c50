// This file finds where Winograd's method would be less accurate than the plain sum.
//
// The method mixes all inputs of a patch, so the largest one sets the rounding error even of outputs that do
// not read it.
#pragma once

#include "convolution.h"

namespace hvdtrain::BUILD::winograd {

// This class finds the patches of 4 x 4 outputs in which some window's inputs are all far smaller than
// another's, or an input is NaN or too large to transform.
class WidePatches {
 public:
  WidePatches(const Call& call, const Convolution& convolution);

  bool has(int64_t sample, int64_t z, int64_t y, int64_t x) const {
    return are_wide_[((sample * w_.axes[0].windows + z) * down_ + y / 4) * across_ + x / 4];
  }
  bool are_most() const { return 2 * count_ > static_cast<int64_t>(are_wide_.size()); }
  std::vector<Range> runs_of_windows() const;

 private:
  const Windows& w_;
  int64_t down_, across_, count_;
  std::vector<uint8_t> are_wide_;
};

// Returns whether an input times a gradient, within one patch, may far exceed the products that some tap
// sums.
bool has_wide_range(const Call& call, const FilterGradient& gradient);

}  // namespace hvdtrain::BUILD::winograd
