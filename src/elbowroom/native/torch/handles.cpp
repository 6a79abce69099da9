#include "torch/handles.h"

#include "torch/engine.h"
#include "torch/internals.h"

namespace elbowroom {

Handle::~Handle() {
  if (engine) engine->drop(*this);
}

// A result belongs to the node that saves it, so holding that tensor itself would be a cycle.
void Handle::keep(const at::Tensor& saved, bool is_input) {
  tensor = is_input ? saved : at::Tensor(saved.tensor_data());
}

void Handle::check_version() const {
  if (!counter.enabled() || counter.current_version() == version) return;
  const bool dense = !tensor.defined() || is_dense(*tensor.unsafeGetTensorImpl());
  const Layout now = tensor.defined() && dense ? Layout(*tensor.unsafeGetTensorImpl()) : layout;
  TORCH_CHECK(false,
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: [",
              dense ? describe(now.dtype().toScalarType(), now.sizes()) : tensor.toString(),
              "] is at version ", counter.current_version(), "; expected version ", version,
              " instead. Hint: enable anomaly detection to find the operation that failed to "
              "compute its gradient, with torch.autograd.set_detect_anomaly(True).");
}

at::Tensor Handle::read() const {
  if (tensor.defined()) return tensor;
  at::Tensor made = layout.over(value->storage);
  if (!made.is_inference()) made.unsafeGetTensorImpl()->set_version_counter(counter);
  return made;
}

void Handles::join(Handle& handle, TensorValue& value) {
  pool_.save(value);
  handle.value = Ref<TensorValue>(&value);
  handle.next_ = std::exchange(value.first_handle, &handle);
  if (handle.next_) handle.next_->previous_ = &handle;
}

void Handles::remove(Handle& handle) {
  --count_;
  if (unpacks_) std::ranges::replace(unpacked_, &handle, nullptr);
  if (handle.value) leave(handle);
}

void Handles::leave(Handle& handle) {
  (handle.previous_ ? handle.previous_->next_ : handle.value->first_handle) = handle.next_;
  if (handle.next_) handle.next_->previous_ = handle.previous_;
  dropped_.push_back(std::exchange(handle.value, {}));
}

void Handles::drop_next() {
  const Ref<TensorValue> value = std::move(dropped_.back());
  dropped_.pop_back();
  pool_.drop(*value);
}

void Handles::move(TensorValue& from, TensorValue& to) {
  to.first_handle = std::exchange(from.first_handle, nullptr);
  for (Handle* one = to.first_handle; one; one = one->next_) one->value = Ref<TensorValue>(&to);
  for (Ref<TensorValue>& value : dropped_) {
    if (value.get() == &from) value = Ref<TensorValue>(&to);
  }
}

bool Handles::let_go(TensorValue& value) {
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  c10::SmallVector<std::pair<const Handle*, Weak>, 4> taken;
  c10::SmallVector<at::Tensor, 4> tensors;
  for (Handle* next = value.first_handle; next;) {
    Handle& handle = *std::exchange(next, next->next_);
    if (!handle.tensor.defined()) continue;
    const c10::TensorImpl& tensor = *handle.tensor.unsafeGetTensorImpl();
    if (!is_dense(tensor) || storage_of(tensor) != value.storage.unsafeGetStorageImpl()) {
      leave(handle);  // the program has assigned to its `.data`
      continue;
    }
    handle.layout.assign(tensor);
    taken.emplace_back(&handle, Weak(handle.tensor.getIntrusivePtr()));
    tensors.push_back(std::move(handle.tensor));
  }
  tensors.clear();
  if (is_only_holder(value.storage)) return true;
  // Both lists are in one order, but handles may have died meanwhile.
  auto* from = taken.begin();
  for (Handle* handle = value.first_handle; handle; handle = handle->next_) {
    if (handle->tensor.defined() || !handle->original) continue;
    auto* found = std::find_if(from, taken.end(), [&](auto& one) { return one.first == handle; });
    if (found == taken.end()) continue;
    from = found;
    if (auto alive = found->second.lock()) handle->tensor = at::Tensor(std::move(alive));
  }
  return false;
}

void Handles::note_unpacked(Handle& handle) { unpacked_[unpacks_++ % unpacked_.size()] = &handle; }

at::Tensor Handles::original_of(const at::Tensor& copy) const {
  const c10::TensorImpl& ours = *copy.unsafeGetTensorImpl();
  for (const Handle* handle : unpacked_) {
    if (!handle || !handle->original || !handle->tensor.defined()) continue;
    const c10::TensorImpl& theirs = *handle->tensor.unsafeGetTensorImpl();
    if (is_dense(theirs) && storage_of(theirs) == storage_of(ours) &&
        Layout(theirs).matches(ours) &&
        handle->version == ours.version_counter().current_version() &&
        handle->tensor.grad_fn() == copy.grad_fn()) {
      return handle->tensor;
    }
  }
  return copy;
}

}  // namespace elbowroom
