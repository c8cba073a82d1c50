// This file declares all that a kernel sees of TensorFlow. Only op.cc and variables_op.cc include
// TensorFlow's headers, which take long to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

// Some files are compiled twice, for activations of each type. Each build has a namespace of its own.
#ifdef BFLOAT16
#define BUILD bfloat16
#else
#define BUILD float32
#endif

namespace hvdtrain {

// An array is dense and in row-major order. Its data need not start on a vector's boundary.
struct Array {
  void* data;
  std::vector<int64_t> shape;
  int64_t size;

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
  float* floats() const { return as<float>(); }
  // Returns the size of an axis. A negative axis counts from the end.
  int64_t extent(int axis) const { return shape.at(axis < 0 ? shape.size() + axis : axis); }
};

struct Call {
  std::vector<Array> inputs, outputs;  // The outputs are allocated, but not initialized.
  std::vector<int64_t> integers;
  std::vector<float> reals;
  int threads;
  // Runs work(first, end) over pieces of [0, count), at most one piece for each thread. The pieces depend
  // on the count and the threads alone, so results repeat. `work` must not throw.
  std::function<void(int64_t count, const std::function<void(int64_t, int64_t)>& work)> in_parallel;
};

using Kernel = void (*)(const Call&);
bool add_kernel(const char* name, int value_size, Kernel kernel);

// Fails the op with the message unless the condition holds.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

}  // namespace hvdtrain

#define KERNEL(name)                                                                      \
  static void name(const ::hvdtrain::Call& call);                                         \
  static const bool name##_is_added = ::hvdtrain::add_kernel(#name, sizeof(Value), name); \
  static void name(const ::hvdtrain::Call& call)
