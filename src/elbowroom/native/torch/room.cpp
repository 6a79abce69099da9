// An engine's side of the ceiling: allocating, refusing, and the kernels that the pool asks for.
#include <ATen/Context.h>

#include "torch/engine.h"
#include "torch/managed_use.h"
#include "torch/packing.h"
#include "torch/recipes.h"
#include "torch/residency.h"

namespace elbowroom {

c10::DataPtr Engine::allocate(Bytes nbytes, Allocate plain) {
  const Lock lock(*this);
  if (pool.accounts.empty()) return plain();
  if (streams.capturing()) {
    c10::DataPtr data = plain();
    allocations->disown(data.get());
    return data;
  }
  Gauge& tensors = *pool.accounts.innermost().tensors;
  const bool for_program = lock.is_outermost();
  const bool measured = for_program && running.traits;
  allocations->refresh();
  const Bytes before = tensors.level();
  if (measured && !running.base) running.base = before;
  Bytes freed = 0;
  c10::DataPtr data;
  if (!lock.could_evict()) {
    data = plain();
  } else {
    try {
      if (for_program && !measured && following &&
          following->in_backward() == (backward_id() != -1)) {
        following->allocation(nbytes);
      }
      data = allocate_or_evict(nbytes, [&] {
        freed = before - tensors.level();
        return plain();
      });
    } catch (...) {
      if (measured) {
        running.refusal = std::current_exception();
        running.had_mkldnn = at::globalContext().userEnabledMkldnn();
      }
      throw;
    }
  }
  allocations->add(data, nbytes);
  if (streams.on_side()) allocations->disown(data.get());
  pool.accounts.allocated(data.get(), nbytes);
  journal.allocated();
  if (measured && running.base) {
    *running.base -= freed;
    running.need = std::max(running.need, tensors.level() - *running.base);
  }
  return data;
}

// The allocator's own error means evict and retry. It is never passed on, since cuDNN would catch
// it and take another algorithm, with other rounding.
c10::DataPtr Engine::allocate_or_evict(Bytes nbytes, Allocate plain) {
  constexpr Bytes kFirstRetry = 32 << 20;
  const Draw::Pause pause;
  pool.make_room(allocations->rounded(nbytes));
  for (Bytes goal = kFirstRetry;; goal = std::min(2 * goal, kUnlimited)) {
    try {
      return plain();
    } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch)
    }
    if (!pool.accounts.allocation_failed() || !pool.evict(std::max(goal, nbytes))) {
      if (!uncap) refuse(pool.accounts.innermost(), {Breach::kAllocator, 0, nbytes});
      std::exchange(uncap, nullptr)();
    }
    allocations->refresh();
  }
}

void Engine::refuse(Account& account, const Breach& breach) {
  Block& block = block_of(account);
  block.tensors->poll();
  Bytes taken = 0;
  if (running.traits && running.base && mutex_.is_outermost()) {
    taken = std::min(running.need, pool.accounts.innermost().tensors->level() - *running.base);
  }
  const bool exhausted = breach.kind != Breach::kOvershoot;
  const Bytes movable = exhausted && !tier ? movable_bytes(block) : 0;
  std::vector<Kept> kept =
      journal.census(block, exhausted, running.traits ? running.traits->name.c_str() : "",
                     std::max<Bytes>(taken, 0));
  std::erase_if(kept, [](const Kept& one) { return one.reason == Reason::kRoom; });
  for (const auto& open : pool.accounts.all()) journal.refused(block_of(*open), kept);
  const Finally ended([&] { journal.end_step(); });  // though a traceback may keep its graph
  Ceiling& ceiling = *block.ceilings[breach.ceiling];
  if (!ceiling.refusal) ceiling.refusal = breach;
  const Bytes pinned = [&] {
    const std::lock_guard lock(managed_mutex());
    return Residency::on(device).pinned(*this);
  }();
  block.refuse(
      breach, kept,
      {movable, pinned, deferral.policy.avoidable(breach.nbytes), deferral.maker.making()});
  throw std::logic_error("a refusal did not raise");
}

// What is saved, cannot be recomputed, and could be offloaded.
Bytes Engine::movable_bytes(const Block& block) {
  Bytes total = 0;
  for (const StorageRecord* record : storages.live()) {
    const Ref<TensorValue> value = record->current;
    if (value && block.counts(*record) && value->movable && !value->recipe &&
        pool.is_evictable(*value)) {
      total += value->nbytes;
    }
  }
  return total;
}

bool Engine::has_managed() const { return Managed::any(); }

Bytes Engine::evict_managed(Bytes nbytes, double rival) {
  const Streams::OnMain stream(streams);
  const std::lock_guard lock(managed_mutex());
  return Residency::on(device).evict(this, nbytes, rival);
}

void Engine::keep_copy(Value& value) {
  const Streams::OnMain stream(streams);
  const Scoped evicting(may_evict, true);
  TensorValue& held = tensor_value(value);
  ManagedUse use;
  use.add(held.storage.unsafeGetStorageImpl());
  use.bring(false);
  c10::Storage copy = copy_of(held.storage);
  StorageRecord& record = storages.add(copy, Reason::kCopy);
  if (held.home) record.label = held.home->label;
  held.storage = std::move(copy);
  held.is_copy = true;
}

void Engine::replay(Recipe& recipe) {
  auto& call = static_cast<CallRecipe&>(recipe);
  if (call.ambient.uses_threads() && getpid() != process_) {  // on fewer, it may round otherwise
    cannot_recompute(
        "an evicted tensor cannot be recomputed in a forked child: it was made on several threads, "
        "and OpenMP's do not survive a fork. Use it in the process that made it.");
  }
  storages.tidy();
  {
    const Streams::OnMain stream(streams);
    const Scoped evicting(may_evict, true);
    ManagedUse use;
    for (const Input& input : call.inputs) {
      use.add(tensor_value(*input.value).storage.unsafeGetStorageImpl());
    }
    use.bring(true);
    call.run(device, storages, watch);
  }
  journal.replayed(recipe.place, recipe.cost);
}

bool Engine::pack(Value& value) {
  const Streams::OnMain stream(streams);
  TensorValue& mask = tensor_value(value);
  try {
    mask.packed_storage = pack_mask(mask);
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  storages.add(mask.packed_storage, Reason::kPacked).label.maker = "a mask";
  return true;
}

void Engine::unpack(Value& value) {
  {
    const Streams::OnMain stream(streams);
    const Scoped evicting(may_evict, true);
    const c10::Storage storage = unpack_mask(tensor_value(value));
    StorageRecord& record = storages.add(storage, Reason::kRoom);
    record.label.maker = "a mask";
    watch.house(tensor_value(value), record);
  }
  journal.replayed(value.place, value.packing.cost);
}

}  // namespace elbowroom
