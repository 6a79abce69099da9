// The kernels that Inductor generates, as operators. To the recorder they are like any other: each
// gets a recipe, and a replay launches the same code again. torch/compiled.py finds them.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>

namespace elbowroom {

// One launch, but for its tensors.
struct Launch final : torch::CustomClassHolder {
  std::function<void(at::TensorList reads, at::TensorList writes)> run;
  double seconds_per_element = 0;  // on a CPU, beyond moving it
};

inline Launch& launch_of(const c10::IValue& capsule) {
  return static_cast<Launch&>(*capsule.toCapsule());
}

// Must come before the operators are intercepted.
void define_kernels();
// Whether this thread's operators reach the recorder.
bool is_heard();
// A kernel may read what it writes. One that does not `repeat` is never run twice.
void launch(c10::intrusive_ptr<Launch> kernel, bool repeats, at::TensorList reads,
            at::TensorList writes);
// Nothing will read what the tensor's storage holds now, so its next value does not depend on it.
void declare_blank(const at::Tensor& tensor);

}  // namespace elbowroom
