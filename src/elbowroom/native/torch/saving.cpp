// An engine's side of autograd's saved tensors.
#include "torch/engine.h"
#include "torch/internals.h"

namespace elbowroom {
namespace {

void keep_in_place(StorageRecord& record) {
  record.stays = true;
  record.value().movable = false;
  record.value().forget(Reason::kInUse);
}

}  // namespace

void Engine::save(Handle& handle, const at::Tensor& given, Saving how) {
  const Lock lock(*this);
  if (!lock.is_outermost() || streams.capturing()) return handle.keep(given, how.is_input);
  const bool backward = advance();
  const at::Tensor tensor = backward && how.is_input ? handles.original_of(given) : given;
  if (!has_graph_ || !pool.accounts.innermost().enforced ||
      !block_of(pool.accounts.innermost()).training) {
    begin_graph();
  }
  follow();
  if (!backward && !journal.in_step()) journal.begin_step();

  StorageRecord& record = record_of(tensor);
  if (record.flagged && !record.parameter) watch.look(record);  // a raw kernel may have filled it
  if (!record.parameter && tensor.requires_grad() && is_parameter(tensor)) {
    record.parameter = how.stays = true;
    journal.meet(record, tensor);
  }
  journal.saved(record);
  record.saved = true;
  record.sealed = false;
  if (streams.on_side()) {
    watch.expose(record, true);
    how.stays = true;
  }
  if (how.by_function && !how.stays && !record.parameter)
    how.stays = search_addresses(tensor, record);
  if (how.stays) keep_in_place(record);

  handle.engine = shared_from_this();
  handles.add();
  // A weight's `.data` may be replaced to free it, so nothing but its own tensor may hold that.
  if (how.stays || record.parameter || !(record.can_move() || record.value().recipe)) {
    handle.keep(tensor, how.is_input);
  } else {
    handles.join(handle, record.value());
    if (how.is_input) {
      handle.tensor = tensor;
    } else {
      handle.layout.assign(*tensor.unsafeGetTensorImpl());
    }
  }
  handle.position = pool.position = pool.clock;
  if (following) following->saved(handle);
}

// Keeps in place all that a custom function has the address of. Returns whether that may include
// the tensor that it is saving. One that still has its recipe has given out no writable pointer.
bool Engine::search_addresses(const at::Tensor& tensor, StorageRecord& record) {
  const bool has_recipe = static_cast<bool>(record.value().recipe);
  if (!tier && !has_recipe) {
    record.unsearched = true;
    return false;
  }
  const Addresses kept = host().addresses(tensor);
  bool found = !kept.complete && !has_recipe;
  if (kept.sorted.empty()) return found;
  for (StorageRecord* other : storages.live()) {
    const auto start = reinterpret_cast<uintptr_t>(other->address);
    const auto next = std::ranges::lower_bound(kept.sorted, start);
    if (next == kept.sorted.end() || *next - start >= static_cast<size_t>(other->nbytes)) continue;
    keep_in_place(*other);
    found = found || other == &record;
  }
  return found;
}

at::Tensor Engine::load(Handle& handle) {
  const Lock lock(*this);
  const bool backward = advance();
  pool.position = handle.position;
  if (streams.capturing() && !handle.tensor.defined()) {
    cannot_recompute(
        "a backward cannot be captured into a CUDA graph if its forward ran under a budget, which "
        "may move what that saved. Capture the forward too.");
  }
  if (following) following->loaded(handle);
  if (!handle.tensor.defined()) {
    const Ref<TensorValue> value = handle.value;
    pool.restore(*value);
    watch.unseal(*handle.value);
    if (streams.on_side() && handle.value->home) {
      watch.expose(*handle.value->home, true);
      streams.lend(handle.value->storage.data_ptr());
    }
  } else if (backward && c10::GradMode::is_enabled()) {
    handles.note_unpacked(handle);
  }
  at::Tensor tensor = handle.read();
  if (backward) pool.offloader.fetch_ahead();
  return tensor;
}

at::Tensor Engine::peek(Handle& handle) {
  const Lock lock(*this);
  if (handle.tensor.defined()) return handle.tensor;
  if (!lock.is_outermost() || !handle.value->held || handle.value->offloaded) return {};
  if (handle.value->home) handle.value->home->sealed = false;
  return handle.read();
}

void Engine::copy(const Handle& from, Handle& to) {
  const Lock lock(*this);
  to.engine = from.engine;
  handles.add();
  to.tensor = from.tensor;
  to.layout = from.layout;
  if (!from.value) return;
  const Scoped clock(pool.clock, from.value->last_use), position(pool.position, pool.position);
  const Scoped last_use(from.value->last_use, from.value->last_use);
  handles.join(to, *from.value);
}

void Engine::discard(std::unique_ptr<Handle> handle) {
  if (!handle->engine || !handle->engine->has_had_tier_) return;
  const std::shared_ptr<Engine> engine = handle->engine;
  {
    const std::lock_guard lock(engine->late_mutex_);
    engine->late_.push_back(std::move(handle));
  }
  engine->drop_late();
}

void Engine::drop_late() {
  std::unique_lock list(late_mutex_);
  if (late_.empty() || !mutex_.try_lock()) return;
  const Lock lock(*this, std::adopt_lock);
  const auto dropped = std::exchange(late_, {});
  list.unlock();
}

void Engine::drop(Handle& handle) {
  const Lock lock(*this);
  if (following) following->dropped(handle);
  handles.remove(handle);
}

}  // namespace elbowroom
