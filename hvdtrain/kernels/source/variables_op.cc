// These ops put a variable into memory of our choice, and find out how many tensors refer to that memory.
#include <sys/mman.h>
#include <unistd.h>

#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace hvdtrain {
namespace {

namespace tf = tensorflow;

// Gives the whole pages of a tensor back to the system. The allocator would keep them, although nothing may
// need them again.
void give_back_pages(const tf::Tensor& tensor) {
  const uintptr_t page = getpagesize(), start = reinterpret_cast<uintptr_t>(tensor.data());
  const uintptr_t first = (start + page - 1) / page * page, end = (start + tensor.TotalBytes()) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

// This op makes a tensor's memory the variable's own. Unlike an assignment, it is sure to copy nothing.
class Adopt : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    tf::core::RefCountPtr<tf::Var> variable;
    OP_REQUIRES_OK(context, tf::LookupResource(context, tf::HandleFromInput(context, 0), &variable));
    tf::mutex_lock lock(*variable->mu());
    tf::Tensor shaped;
    OP_REQUIRES(context, shaped.CopyFrom(context->input(1), variable->tensor()->shape()),
                absl::InvalidArgumentError("the memory does not have the variable's size"));
    if (variable->tensor()->RefCountIsOne()) give_back_pages(*variable->tensor());
    *variable->tensor() = shaped;
    // In copy-on-read mode TensorFlow scatters into the memory without checking who else refers to it.
    variable->copy_on_read_mode.store(false);
  }
};

// This op gives a row for each variable: its address, and the number of tensors that refer to its memory.
class Locate : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    tf::Tensor* output;
    OP_REQUIRES_OK(context, context->allocate_output(0, {context->num_inputs(), 2}, &output));
    auto rows = output->matrix<int64_t>();
    for (int index = 0; index < context->num_inputs(); ++index) {
      tf::core::RefCountPtr<tf::Var> variable;
      OP_REQUIRES_OK(context, tf::LookupResource(context, tf::HandleFromInput(context, index), &variable));
      tf::tf_shared_lock lock(*variable->mu());
      const tf::Tensor& tensor = *variable->tensor();
      rows(index, 0) = reinterpret_cast<int64_t>(tensor.data());
      rows(index, 1) = tensor.data() ? tensor.RefCount() : 0;
    }
  }
};

REGISTER_OP("HvdtrainAdopt").Input("variable: resource").Input("value: float");
REGISTER_KERNEL_BUILDER(Name("HvdtrainAdopt").Device(tf::DEVICE_CPU), Adopt);
REGISTER_OP("HvdtrainLocate")
    .Input("variables: count * resource")
    .Output("rows: int64")
    .Attr("count: int")
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      context->set_output(0, context->Matrix(context->num_inputs(), 2));
      return absl::OkStatus();
    });
REGISTER_KERNEL_BUILDER(Name("HvdtrainLocate").Device(tf::DEVICE_CPU), Locate);

}  // namespace
}  // namespace hvdtrain
