// A WindowCursor walks over the windows of a convolution in order, and needs no division to advance.
#pragma once

#include "convolution.h"

namespace hvdtrain::BUILD {

class WindowCursor {
 public:
  WindowCursor(const Windows& windows, int64_t index) : w_(windows) {
    for (int a = 2; a >= 0; --a) {
      place_[a] = index % w_.axes[a].windows;
      index /= w_.axes[a].windows;
    }
    sample_ = index;
    locate();
  }

  void advance() {
    const Axis& x = w_.axes[2];
    if (++place_[2] < x.windows) {
      source_offset += x.source_step * w_.channels;
      target_offset += x.target_step * w_.columns;
      inside[2] = taps_inside(2);
      return;
    }
    int a = 2;
    while (a >= 0 && place_[a] == w_.axes[a].windows) {
      place_[a--] = 0;
      ++(a < 0 ? sample_ : place_[a]);
    }
    locate();
  }

  bool is_whole() const { return inside[0].size() * inside[1].size() * inside[2].size() == w_.taps(); }

  int64_t source_offset;  // This is the offset of the first tap, which may lie outside the source.
  int64_t target_offset;
  Range inside[3];  // For each axis, these are the taps that are not padding.

 private:
  int64_t source_at(int a) const { return w_.axes[a].source_first + place_[a] * w_.axes[a].source_step; }
  int64_t target_at(int a) const { return w_.axes[a].target_first + place_[a] * w_.axes[a].target_step; }

  Range taps_inside(int a) const {
    const int64_t first = std::clamp<int64_t>(-source_at(a), 0, w_.axes[a].taps);
    return {first, std::clamp(w_.axes[a].source_size - source_at(a), first, w_.axes[a].taps)};
  }

  void locate() {
    source_offset = w_.source_offset(sample_, source_at(0), source_at(1), source_at(2));
    target_offset = w_.target_offset(sample_, target_at(0), target_at(1), target_at(2));
    for (int a = 0; a < 3; ++a) inside[a] = taps_inside(a);
  }

  const Windows& w_;
  int64_t sample_, place_[3];
};

}  // namespace hvdtrain::BUILD
