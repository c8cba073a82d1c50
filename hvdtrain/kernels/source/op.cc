// This file defines the one TensorFlow op through which every kernel is called by its name.
#include <algorithm>
#include <map>
#include <string>

#include "kernel.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"

namespace hvdtrain {
namespace {

namespace tf = tensorflow;

// Returns the table of kernels, whose keys are a kernel's name and the size of its values in bytes.
std::map<std::pair<std::string, int>, Kernel>& kernels() {
  static std::map<std::pair<std::string, int>, Kernel> all;
  return all;
}

Array array_of(const tf::Tensor& tensor) {
  const auto shape = tensor.shape().dim_sizes();
  return {tensor.data(), {shape.begin(), shape.end()}, tensor.NumElements()};
}

class CallKernel : public tf::OpKernel {
 public:
  explicit CallKernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    std::string name;
    OP_REQUIRES_OK(context, context->GetAttr("kernel", &name));
    OP_REQUIRES_OK(context, context->GetAttr("integers", &integers_));
    OP_REQUIRES_OK(context, context->GetAttr("reals", &reals_));
    OP_REQUIRES_OK(context, context->GetAttr("reuses", &reuses_));
    // The first input's type chooses between the float32 and the bfloat16 build.
    const auto found = kernels().find({name, context->input_type(0) == tf::DT_BFLOAT16 ? 2 : 4});
    OP_REQUIRES(context, found != kernels().end(), absl::NotFoundError("hvdtrain has no kernel " + name));
    kernel_ = found->second;
  }

  void Compute(tf::OpKernelContext* context) override {
    const auto* workers = context->device()->tensorflow_cpu_worker_threads();
    Call call{{}, {}, integers_, reals_, workers->num_threads, nullptr};
    call.in_parallel = [workers](int64_t count, const std::function<void(int64_t, int64_t)>& work) {
      if (count <= 0) return;
      const int64_t piece = (count + workers->num_threads - 1) / workers->num_threads;
      if (piece == count) return work(0, count);
      using Pool = tf::thread::ThreadPool;
      const Pool::SchedulingParams fixed(Pool::SchedulingStrategy::kFixedBlockSize, std::nullopt, piece);
      workers->workers->ParallelFor(count, fixed, work);
    };
    const int first_shape = context->num_inputs() - context->num_outputs();
    for (int index = 0; index < first_shape; ++index) call.inputs.push_back(array_of(context->input(index)));
    for (int index = 0; index < context->num_outputs(); ++index) {
      tf::TensorShape shape;
      const auto sizes = context->input(first_shape + index).flat<int64_t>();
      OP_REQUIRES_OK(context, tf::TensorShapeUtils::MakeShape(sizes.data(), sizes.size(), &shape));
      std::vector<int> reusable;
      if (reuses_[index] >= 0) reusable.push_back(reuses_[index]);
      tf::Tensor* output;
      OP_REQUIRES_OK(context, context->forward_input_or_allocate_output(reusable, index, shape, &output));
      call.outputs.push_back(array_of(*output));
    }
    try {
      kernel_(call);
    } catch (const std::exception& error) {
      context->SetStatus(absl::InvalidArgumentError(error.what()));
    }
  }

 private:
  Kernel kernel_;
  std::vector<int64_t> integers_;
  std::vector<float> reals_;
  std::vector<int> reuses_;
};

absl::Status shapes_as_given(tf::shape_inference::InferenceContext* context) {
  const int first_shape = context->num_inputs() - context->num_outputs();
  for (int index = 0; index < context->num_outputs(); ++index) {
    tf::shape_inference::ShapeHandle shape;
    TF_RETURN_IF_ERROR(context->MakeShapeFromShapeTensor(first_shape + index, &shape));
    context->set_output(index, shape);
  }
  return absl::OkStatus();
}

REGISTER_OP("HvdtrainKernel")
    .Input("inputs: input_types")
    .Input("shapes: count * int64")
    .Output("outputs: output_types")
    .Attr("kernel: string")
    .Attr("integers: list(int)")
    .Attr("reals: list(float)")
    .Attr("reuses: list(int)")
    .Attr("input_types: list(type)")
    .Attr("output_types: list(type)")
    .Attr("count: int")
    .SetShapeFn(shapes_as_given);
REGISTER_KERNEL_BUILDER(Name("HvdtrainKernel").Device(tf::DEVICE_CPU), CallKernel);

}  // namespace

bool add_kernel(const char* name, int value_size, Kernel kernel) {
  return kernels().insert({{name, value_size}, kernel}).second;
}

}  // namespace hvdtrain
