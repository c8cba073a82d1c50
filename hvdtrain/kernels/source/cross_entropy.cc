// This kernel computes softmax with cross-entropy, for labels that are class numbers.
#include <string>

#include "kernel.h"
#include "softmax.h"

namespace hvdtrain::BUILD::layers {

// Inputs: logits, labels. Outputs: the losses, and their slopes with respect to the logits.
KERNEL(sparse_cross_entropy) {
  const int64_t classes = call.inputs[0].extent(-1), rows = call.inputs[1].size;
  const int64_t* labels = call.inputs[1].as<int64_t>();
  require(call.inputs[0].size == rows * classes && call.outputs[0].shape == call.inputs[1].shape,
          "The labels must have the shape of the logits without their last axis.");
  for (int64_t row = 0; row < rows; ++row) {
    if (labels[row] >= 0 && labels[row] < classes) continue;
    throw std::invalid_argument("Received a label value of " + std::to_string(labels[row]) +
                                " which is outside the valid range of [0, " + std::to_string(classes) + ").");
  }
  call.in_parallel(rows, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      const float* logits = call.inputs[0].floats() + row * classes;
      float* slopes = call.outputs[1].floats() + row * classes;
      const float of_label = logits[labels[row]];
      const Exponentials found = write_exponentials(logits, classes, slopes);
      call.outputs[0].floats()[row] = std::log(found.sum) - (of_label - found.largest);
      scale_row(slopes, classes, 1 / found.sum);
      slopes[labels[row]] -= 1;
    }
  });
}

}  // namespace hvdtrain::BUILD::layers
