#include "torch/hooks.h"

#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/view_ops.h>
#include <torch/library.h>

#include "torch/deferred.h"
#include "torch/managed_use.h"

namespace elbowroom {
namespace {

using Impl = c10::intrusive_ptr<c10::TensorImpl>;

// Gives a new alias of a hooked tensor the same hooks.
void inherit(c10::TensorImpl& alias) {
  if (deferred_of(storage_of(alias))) {
    hook_deferred(alias);
  } else if (const std::shared_ptr<Managed> managed = Managed::find(storage_of(alias))) {
    managed->join(alias, false);
  }
}

class HookedImpl final : public c10::TensorImpl {
 public:
  using c10::TensorImpl::TensorImpl;
  HookedImpl(const HookedImpl&) = delete;
  HookedImpl& operator=(const HookedImpl&) = delete;
  ~HookedImpl() override { Managed::leave(*this); }

  void release_resources() override {
    Managed::leave(*this);
    c10::TensorImpl::release_resources();
  }

  // It is asked on the way to every data pointer.
  bool has_storage() const override {
    if (is_in_profiler(__builtin_return_address(0))) return false;
    bring(true);
    return c10::TensorImpl::has_storage();
  }
  const c10::Storage& storage() const override {
    bring(false);
    return c10::TensorImpl::storage();
  }

  Impl shallow_copy_and_detach(const c10::VariableVersion& version, bool allow) const override {
    Impl alias = c10::TensorImpl::shallow_copy_and_detach(version, allow);
    inherit(*alias);
    return alias;
  }
  Impl shallow_copy_and_detach(c10::VariableVersion&& version, bool allow) const override {
    Impl alias = c10::TensorImpl::shallow_copy_and_detach(std::move(version), allow);
    inherit(*alias);
    return alias;
  }
  void shallow_copy_from(const Impl& data) override {
    c10::TensorImpl::shallow_copy_from(data);
    follow_assignment(*this);
  }

  void deny_density() { is_non_overlapping_and_dense_ = false; }

 private:
  void bring(bool for_pointer) const {
    auto& self = const_cast<HookedImpl&>(*this);
    if (const Deferred* deferred = deferred_of(storage_of(self))) {
      // Compiled autograd would otherwise bring back all that is saved, only to trace it.
      const bool may_wait = deferred->saved && !for_pointer && PyGILState_Check();
      if (may_wait && host().intent(false) == Intent::kTrace) return;
      make_whole(self, nullptr);
    }
    if (!on_access(self, for_pointer)) {
      Managed::leave(self);
      unhook(self);
    }
  }
};
static_assert(sizeof(HookedImpl) == sizeof(c10::TensorImpl));

void*& table_of(const c10::TensorImpl& tensor) {
  return *reinterpret_cast<void**>(const_cast<c10::TensorImpl*>(&tensor));
}

template <class Class>
void* table() {
  static const c10::TensorImpl& sample = *new Class(c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                    caffe2::TypeMeta::Make<uint8_t>(), c10::kCPU);
  return table_of(sample);
}

// Every other view is made of these.
template <class Op, class Schema = typename Op::schema>
struct View;

template <class Op, class... Arguments>
struct View<Op, at::Tensor(const at::Tensor&, Arguments...)> {
  static at::Tensor run(c10::DispatchKeySet keys, const at::Tensor& self, Arguments... arguments) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
    c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
    if (std::is_same_v<Op, at::_ops::view_dtype> && any_deferred()) make_whole(impl, "view");
    if (!is_hooked(impl) && !(any_deferred() && deferred_of(storage_of(impl)))) {
      return Op::redispatch(keys, self, std::move(arguments)...);
    }
    const at::Tensor view = Op::redispatch(keys, without_hooks(impl), std::move(arguments)...);
    inherit(*view.unsafeGetTensorImpl());
    return view;
  }
};

bool can_be_data_of(const at::Tensor& self, const at::Tensor& data) {
  c10::TensorImpl& impl = *data.unsafeGetTensorImpl();
  if (any_deferred()) make_whole(impl, "an assignment to .data");
  if (is_hooked(impl) && !is_hooked(*self.unsafeGetTensorImpl())) std::ignore = impl.storage();
  return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(data.key_set());
}

}  // namespace

bool is_hooked(const c10::TensorImpl& tensor) { return table_of(tensor) == table<HookedImpl>(); }

bool hook(c10::TensorImpl& tensor) {
  if (table_of(tensor) == table<c10::TensorImpl>()) table_of(tensor) = table<HookedImpl>();
  return is_hooked(tensor);
}

void unhook(c10::TensorImpl& tensor) {
  if (is_hooked(tensor)) table_of(tensor) = table<c10::TensorImpl>();
}

// Autograd would ask for the storage of a dense gradient, to add another to it in place.
void hook_deferred(c10::TensorImpl& tensor) {
  if (hook(tensor)) static_cast<HookedImpl&>(tensor).deny_density();
}

at::Tensor without_hooks(c10::TensorImpl& tensor) {
  const c10::InferenceMode as_it_was(tensor.is_inference());
  return Layout(tensor).over(tensor.unsafe_storage());
}

void intercept_aliasing() {
  using Key = c10::DispatchKey;
  const auto for_ever = [](Key key) {
    return new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  };
  for (const Key key : {Key::AutogradCPU, Key::AutogradCUDA, Key::CPU, Key::CUDA}) {
    for_ever(key)->impl("_has_compatible_shallow_copy_type", TORCH_FN(can_be_data_of));
  }
  torch::Library* library = for_ever(kKey);
  library->impl("alias", TORCH_FN(View<at::_ops::alias>::run));
  library->impl("as_strided", TORCH_FN(View<at::_ops::as_strided>::run));
  library->impl("view", TORCH_FN(View<at::_ops::view>::run));
  library->impl("view.dtype", TORCH_FN(View<at::_ops::view_dtype>::run));
  library->impl("_reshape_alias", TORCH_FN(View<at::_ops::_reshape_alias>::run));
  library->impl("_unsafe_view", TORCH_FN(View<at::_ops::_unsafe_view>::run));
}

}  // namespace elbowroom
