// The hook by which autograd gives its saved tensors to an engine. It takes no GIL, and is not on
// the stack of `saved_tensors_hooks`, so the user's own hooks always win.
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>

#include "torch/deferred.h"
#include "torch/session.h"

namespace elbowroom {
namespace {

using Hooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

// A node is made, then saves its inputs, then runs its operator, then saves its results.
bool is_result(const at::Tensor& tensor) {
  if (!tensor.requires_grad()) return false;
  const auto& node = tensor.grad_fn();
  const uint64_t next = at::sequence_number::peek();
  return node && (node->sequence_nr() + 1 >= next || next == node_at_last_operator());
}

at::Tensor load(Handle& handle) {
  handle.check_version();
  return handle.engine ? handle.engine->load(handle) : handle.tensor;
}

PyObject* load_from_python(PyObject* /*module*/, PyObject* data) {
  PyObject* capsule = PyTuple_Check(data) ? PyTuple_GetItem(data, 0) : data;
  auto* handle =
      capsule ? static_cast<Handle*>(PyCapsule_GetPointer(capsule, kHandleCapsule)) : nullptr;
  if (!handle) return nullptr;
  return host().guarded([&] { return to_python(load(*handle)); });
}

class SavedTensor final : public torch::autograd::SavedVariableHooks {
 public:
  ~SavedTensor() override {
    if (own_) Engine::discard(std::move(own_));
  }

  void call_pack_hook(const at::Tensor& tensor) override {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    std::optional<Saving> how;
    const bool stands_in = is_stand_in(tensor);
    if (stands_in) how = Saving{false, false};
    if (!how && PyGILState_Check()) how = host().saving(tensor);
    const bool by_operator = !how;
    if (!how) how = Saving{!is_result(tensor), false};
    handle_->counter = impl.version_counter();
    handle_->version = handle_->counter.current_version();
    handle_->original = how->is_input;
    if (stands_in) return handle_->keep(tensor, false);
    if (any_deferred()) {
      const std::lock_guard lock(deferred_mutex());
      if (by_operator && waiting_op(tensor)) return wait_for(tensor, how->is_input);
      make_whole(*tensor.unsafeGetTensorImpl(), "a custom function or a checkpoint");
    }
    Session* session = Session::current();
    if (session && is_dense(impl)) {
      const auto engine = session->engine_for(impl.device());
      if (engine) return engine->save(*handle_, tensor, *how);
    } else if (session && !impl._is_zerotensor()) {  // a tangent of zeros has no bytes
      for (const auto& engine : session->engines()) {
        const Engine::Lock lock(*engine);
        engine->note(kNotDense);
      }
    }
    handle_->keep(tensor, how->is_input);
  }

  at::Tensor call_unpack_hook() override { return load(*handle_); }

  // Python may keep these for longer than autograd keeps us, so they get a handle of their own.
  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
      const override {
    auto twin = std::make_unique<Handle>();
    twin->original = handle_->original;
    twin->version = handle_->version;
    twin->counter = handle_->counter;
    twin->position = handle_->position;
    at::Tensor tensor;
    if (handle_->engine) {
      handle_->engine->copy(*handle_, *twin);
      tensor = handle_->engine->peek(*twin);
    } else {
      tensor = twin->tensor = handle_->tensor;
    }
    const bool original = twin->original && twin->tensor.defined();
    const PyGILState_STATE gil = PyGILState_Ensure();
    const Finally release([&] { PyGILState_Release(gil); });
    static PyMethodDef method{"load", &load_from_python, METH_O, nullptr};
    PyObject* capsule = PyCapsule_New(twin.release(), kHandleCapsule, [](PyObject* dying) {
      void* handle = PyCapsule_GetPointer(dying, kHandleCapsule);
      Engine::discard(std::unique_ptr<Handle>(static_cast<Handle*>(handle)));
    });
    PyObject* data =
        Py_BuildValue("NNO", capsule, to_python(tensor), original ? Py_True : Py_False);
    TORCH_CHECK(data, "a saved tensor could not be handed to Python");
    return std::pair(c10::SafePyObject(PyCFunction_New(&method, nullptr), interpreter()),
                     c10::SafePyObject(data, interpreter()));
  }

 private:
  // A deferred tensor's handle is shared, so that the tensor can find it when it is made.
  void wait_for(const at::Tensor& tensor, bool is_input) {
    handle_->keep(tensor, is_input);
    shared_.reset(own_.release(),
                  [](Handle* one) { Engine::discard(std::unique_ptr<Handle>(one)); });
    deferred_of(storage_of(*tensor.unsafeGetTensorImpl()))->savers.push_back(shared_);
  }

  std::unique_ptr<Handle> own_ = std::make_unique<Handle>();
  std::shared_ptr<Handle> shared_;
  Handle* handle_ = own_.get();
};

Hooks (*plain_hooks)(torch::autograd::Engine*) = nullptr;

Hooks default_hooks(torch::autograd::Engine* self) {
  Hooks hooks = plain_hooks(self);
  if (hooks || !Session::current()) return hooks;
  const auto& state = at::SavedTensorDefaultHooks::get_tls_state();
  if (state.is_tracing || state.disabled_error_message) return nullptr;
  return std::make_unique<SavedTensor>();
}

}  // namespace

// A forked child makes autograd's engine anew, so this is done for each block.
void hook_autograd() {
  using torch::autograd::Engine;
  replace_virtual(Engine::get_default_engine(), &Engine::get_default_saved_variable_hooks,
                  &default_hooks, plain_hooks);
}

}  // namespace elbowroom
