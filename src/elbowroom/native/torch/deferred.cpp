#include "torch/deferred.h"

#include "torch/engine.h"

namespace elbowroom {
namespace {

std::atomic<int64_t> deferred_count = 0;

void drop_deferred(void* context) {
  const std::unique_ptr<Deferred> owned(static_cast<Deferred*>(context));
  if (owned->saved) Engine::discard(std::move(owned->saved));
  --deferred_count;
}

c10::Storage empty_storage(Bytes nbytes, c10::Device device) {
  c10::DataPtr data(nullptr, new Deferred, &drop_deferred, device);
  ++deferred_count;
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<size_t>(nbytes),
                       std::move(data));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "this tensor shares its storage with one that a budget has put off computing. Call "
      "data_ptr() on that one before the storage is shared, which computes it.");
  return storage;
}

}  // namespace

EngineMutex& deferred_mutex() {
  static EngineMutex& only = *new EngineMutex;
  return only;
}

bool any_deferred() { return deferred_count.load(std::memory_order_relaxed) > 0; }

Deferred* deferred_of(c10::StorageImpl* storage) {
  return storage ? storage->_mutable_data_ptr_no_checks().cast_context<Deferred>(&drop_deferred)
                 : nullptr;
}

std::shared_ptr<RowOp> waiting_op(const at::Tensor& tensor) {
  const Deferred* deferred = deferred_of(storage_of(*tensor.unsafeGetTensorImpl()));
  return deferred ? deferred->op : nullptr;
}

at::Tensor make_deferred(const std::shared_ptr<RowOp>& op) {
  const c10::DispatchKeySet keys(op->engine->device.is_cpu() ? c10::DispatchKey::CPU
                                                             : c10::DispatchKey::CUDA);
  c10::Storage storage = empty_storage(op->nbytes(), op->engine->device);
  deferred_of(storage.unsafeGetStorageImpl())->op = op;
  op->empty = storage.getWeakStorageImpl();
  auto plain = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys,
                                                    c10::scalarTypeToTypeMeta(op->dtype));
  plain->set_sizes_contiguous(op->sizes);
  hook_deferred(*plain);
  return at::Tensor(std::move(plain));
}

at::Tensor save_behind(Engine& engine, const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!is_dense(impl) || is_hooked(impl) || impl.requires_grad() || tensor.is_inference())
    return {};
  auto handle = std::make_unique<Handle>();
  handle->counter = impl.version_counter();
  engine.save(*handle, tensor, {false, false});
  if (handle->tensor.defined()) {
    Engine::discard(std::move(handle));
    return {};
  }
  const c10::Storage storage = empty_storage(size_of(*storage_of(impl)), impl.device());
  deferred_of(storage.unsafeGetStorageImpl())->saved = std::move(handle);
  at::Tensor stand_in = Layout(impl).over(storage);
  stand_in.unsafeGetTensorImpl()->set_version_counter(impl.version_counter());
  hook_deferred(*stand_in.unsafeGetTensorImpl());
  return stand_in;
}

bool is_stand_in(const at::Tensor& tensor) {
  const Deferred* deferred = deferred_of(storage_of(*tensor.unsafeGetTensorImpl()));
  return deferred && deferred->saved;
}

void make_whole(c10::TensorImpl& tensor, const char* reader) {
  const std::lock_guard lock(deferred_mutex());
  Deferred* deferred = deferred_of(storage_of(tensor));
  if (!deferred) return;
  const c10::Storage empty = tensor.unsafe_storage();
  if (const std::shared_ptr<RowOp> op = deferred->op) {
    op->engine->deferral.maker.make(empty, reader);
    if (op->engine->streams.on_side()) op->engine->streams.lend(deferred->made.data_ptr());
  }
  // No stand-in keeps what another has loaded, since a graph may be kept for a second backward.
  Handle* saved = deferred->saved.get();
  const c10::Storage data = saved ? saved->engine->load(*saved).storage() : deferred->made;
  const bool could_change = tensor.allow_tensor_metadata_change();
  tensor.set_allow_tensor_metadata_change(true);
  tensor.set_storage_keep_dtype(data);
  const Layout layout(tensor);
  tensor.set_sizes_and_strides(layout.sizes(), layout.strides());  // it may be dense again
  tensor.set_allow_tensor_metadata_change(could_change);
}

}  // namespace elbowroom
