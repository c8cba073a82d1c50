// These functions compute ReLU and its gradient. Like TensorFlow's, they pass a NaN on.
#pragma once

#include "vector.h"

namespace hvdtrain::BUILD {

inline Vector rectified(Vector value) { return value < splat(0) ? splat(0) : value; }
inline Vector gated(Vector gradient, Vector gate) { return gradient * (gate > splat(0) ? splat(1) : splat(0)); }

}  // namespace hvdtrain::BUILD
