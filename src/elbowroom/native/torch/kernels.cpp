#include "torch/kernels.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "torch/internals.h"
#include "torch/layouts.h"

namespace elbowroom {
namespace {

void run_launch(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const std::vector<c10::IValue> given = torch::jit::pop(*stack, 3);
  launch_of(given[0]).run(given[1].toTensorVector(), given[2].toTensorVector());
}

void run_blank(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) { stack->pop_back(); }

c10::OperatorHandle own_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Straight to the recorder: neither autograd nor a mode would have seen the kernel.
void call_heard(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  op.redispatchBoxed(c10::DispatchKeySet(kKey).add(c10::DispatchKey::CPU), &stack);
}

}  // namespace

void define_kernels() {
  static auto& library =
      *new torch::Library(torch::Library::DEF, "elbowroom", std::nullopt, __FILE__, __LINE__);
  const auto key = c10::DispatchKey::CompositeExplicitAutograd;
  for (const std::string name : {"kernel", "racing_kernel"}) {
    library.def((name + "(Capsule launch, Tensor[] reads, Tensor(a!)[] writes) -> ()").c_str());
    library.impl(name.c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&run_launch>()));
  }
  library.def("blank_(Tensor(a!) self) -> ()");
  library.impl("blank_",
               torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&run_blank>()));
}

bool is_heard() {
  return c10::impl::tls_is_dispatch_key_included(kKey) &&
         !c10::impl::tls_is_dispatch_key_excluded(kKey);
}

void launch(c10::intrusive_ptr<Launch> kernel, bool repeats, at::TensorList reads,
            at::TensorList writes) {
  static const auto repeating = own_operator("elbowroom::kernel"),
                    racing = own_operator("elbowroom::racing_kernel");
  call_heard(repeats ? repeating : racing,
             {c10::IValue::make_capsule(std::move(kernel)), reads, writes});
}

void declare_blank(const at::Tensor& tensor) {
  static const auto blank = own_operator("elbowroom::blank_");
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!is_dense(impl) || !impl.numel()) return;
  call_heard(blank, {fills_storage(impl) ? tensor : bytes_of(tensor.storage())});
}

}  // namespace elbowroom
