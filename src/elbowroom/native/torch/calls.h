// An operator call that is about to run, taken apart; and how long its kernel takes, by a model.
#pragma once

#include "torch/layouts.h"
#include "torch/operators.h"

namespace elbowroom {

struct StorageRecord;

struct Argument {
  const at::Tensor* tensor;  // on the stack, so it is valid until the kernel runs
  const Traits::TensorArgument* kind;
  int item;  // its place in a list
  bool written;
  StorageRecord* record = nullptr;

  c10::TensorImpl& impl() const { return *tensor->unsafeGetTensorImpl(); }
};

struct Call {
  Call(const Traits& of, c10::DispatchKeySet below, torch::jit::Stack& on);

  c10::IValue& value(int index) const { return stack[first + index]; }
  const at::Tensor* tensor(int index) const;
  bool draws() const;
  bool is_set(int index) const {
    return index >= 0 && value(index).isBool() && value(index).toBool();
  }
  void run() const { traits.op.redispatchBoxed(keys, &stack); }

  // After the kernel: calls `visit(place, tensor)` for each tensor that it returned.
  template <class Visit>
  static void for_each_result(const torch::jit::Stack& stack, size_t first, const Visit& visit) {
    int place = 0;
    for (size_t index = first; index < stack.size(); ++index) {
      const c10::IValue& result = stack[index];
      for (const c10::IValue& item : result.isList() ? result.toListRef() : c10::ArrayRef(result)) {
        if (item.isTensor() && item.toTensor().defined()) visit(place, item.toTensor());
        ++place;
      }
    }
  }

  const Traits& traits;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  size_t first;
  c10::SmallVector<Argument, 8> tensors;
  c10::Device device = c10::kCPU;  // that of its first tensor that is not on the CPU
  bool dense = true;
};

// The bytes behind a tensor, which may be broadcast.
Bytes extent(const c10::TensorImpl& tensor);

// torch/costs.py has the figures. Only their ratios matter, and no kernel is waited for.
struct Speeds {
  double launch, bytes_per_second, flops, half_flops, draws_per_second;

  double moving(Bytes nbytes) const {
    return launch + static_cast<double>(nbytes) / bytes_per_second;
  }
};

// Made from the arguments, and completed from the results.
class Cost {
 public:
  explicit Cost(const Call& call);
  void add_result(int64_t numel, c10::ScalarType dtype);
  void add_result(const c10::TensorImpl& result) {
    add_result(result.numel(), result.dtype().toScalarType());
  }
  double seconds(const Speeds& speeds, bool on_cpu) const;

 private:
  const Traits& traits_;
  Bytes read_ = 0, written_ = 0;
  int64_t most_elements_ = 0, first_elements_ = -1;
  double flops_ = 0, flops_per_result_ = 0, seconds_per_element_;
  bool draws_, narrow_ = false;
};

}  // namespace elbowroom
