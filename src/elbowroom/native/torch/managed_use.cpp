#include "torch/managed_use.h"

#include "torch/hooks.h"
#include "torch/residency.h"
#include "torch/session.h"
#include "torch/signals.h"

namespace at {
// Its header needs OpenMP's.
TORCH_API bool in_parallel_region();
}  // namespace at

namespace elbowroom {
namespace {

thread_local int running_kernels = 0;

// Takes the locks that a device's `Residency` needs.
class Entered {
 public:
  explicit Entered(c10::Device device) : residency(Residency::on(device)) {
    if (Session* session = Session::current()) engine_ = session->engine_for(device);
    if (engine_) {
      lock_.emplace(*engine_);
      if (lock_->is_outermost()) engine_->advance();
      evicting_.emplace(engine_->may_evict, lock_->could_evict());
    }
    guard_ = std::unique_lock(managed_mutex());
  }

  Engine* engine() const { return engine_.get(); }

  Residency& residency;

 private:
  std::shared_ptr<Engine> engine_;
  std::optional<Engine::Lock> lock_;
  std::optional<Scoped<bool>> evicting_;
  std::unique_lock<EngineMutex> guard_;
};

// Whether the call writes all of this argument's storage, and reads none of it.
bool replaces(const Call& call, const Argument& argument) {
  const auto shares = [&](const Argument& other) {
    return storage_of(other.impl()) == storage_of(argument.impl());
  };
  return call.traits.fills && argument.written && argument.kind->index == 0 && call.dense &&
         fills_storage(argument.impl()) && std::ranges::count_if(call.tensors, shares) == 1;
}

// A collective holds its tensors for as long as it runs, so they become ones that keep their bytes.
void lend(c10::TensorImpl& tensor) {
  const auto [managed, is_given] = Managed::of(tensor);
  if (!managed) return;
  const std::lock_guard lock(managed_mutex());
  managed->stays = managed->stays || is_given;
  if (is_given) return;
  Managed::leave(tensor);
  unhook(tensor);
}

// Starts the copies back of the next weights, and in backward of the optimizer's state.
void fetch_ahead(c10::Device device) {
  if (Streams(device).capturing()) return;
  const Entered entered(device);
  entered.residency.fetch_ahead(entered.engine());
}

bool awaits_state(c10::Device device) {
  return (device.is_cpu() || device.is_cuda()) && backward_id() != -1 &&
         Residency::on(device).totals.away[Managed::kState];
}

}  // namespace

// A blank that was never filled must not take the place of the copy.
ManagedUse::~ManagedUse() {
  for (const Entry& entry : entries_) {
    if (entry.is_blank) {
      const std::lock_guard lock(managed_mutex());
      entry.managed->vacate();
    }
    --entry.managed->locks;
  }
}

bool ManagedUse::add(const c10::StorageImpl* storage) {
  std::shared_ptr<Managed> managed = Managed::find(storage);
  if (!managed) return false;
  entries_.emplace_back(std::move(managed)).managed->locks += 1;
  return true;
}

void ManagedUse::bring(bool step) {
  for (Entry& entry : entries_) {
    if (entry.is_read) bring(entry, step);
  }
  if (step && !entries_.empty()) fetch_ahead(entries_.front().managed->device);
}

void ManagedUse::bring(Entry& entry, bool step) {
  Managed& managed = *entry.managed;
  const Entered entered(managed.device);
  Engine* engine = entered.engine();
  if (Streams(managed.device).capturing()) {
    TORCH_CHECK(managed.place == Managed::kHere,
                "a CUDA graph cannot be captured while a tensor that it reads is offloaded. Raise "
                "the limit, or do not manage what it reads.");
    managed.stays = true;
    return;
  }
  if (step && managed.kind == Managed::kWeight) entered.residency.note(managed, engine);
  entered.residency.warm(managed, engine);
  std::optional<HeldSignals> held;
  if (managed.place != Managed::kHere) held.emplace();
  // A recipe may want the old bytes. If none can, even a damaged copy can be loaded over.
  const bool blank =
      entry.is_replaced && managed.place == Managed::kAway && !(engine && engine->handles.any());
  if (managed.place == Managed::kAway) entered.residency.fetch(managed, engine, false, blank);
  if (managed.place == Managed::kIncoming) managed.collect();
  entry.is_blank = blank;
  managed.follow_stream();
  if (managed.manager.expired() && !blank) managed.retire();
}

void ManagedUse::bring_ahead() {
  for (const Entry& entry : entries_) {
    const Entered entered(entry.managed->device);
    if (entry.managed->place != Managed::kAway) continue;
    if (!entered.residency.fetch(*entry.managed, entered.engine(), true)) return;
  }
}

void ManagedUse::send() {
  std::vector<std::shared_ptr<Managed>> done;
  for (Entry& entry : std::exchange(entries_, {})) {
    --entry.managed->locks;
    done.push_back(std::move(entry.managed));
  }
  for (const std::shared_ptr<Managed>& managed : done) {
    const Entered entered(managed->device);
    if (managed->kind == Managed::kState) entered.residency.send_ahead(*managed, entered.engine());
  }
}

void ManagedUse::around(const Call& call, c10::function_ref<void()> run) {
  const Traits& traits = call.traits;
  ManagedUse use;
  for (const Argument& argument : call.tensors) {
    if (!use.add(storage_of(argument.impl()))) continue;
    Entry& entry = use.entries_.back();
    entry.is_read = !traits.reads_shape || argument.kind->index || argument.written;
    entry.is_written = argument.written;
    entry.is_replaced = replaces(call, argument);
  }
  use.bring(true);
  if (use.entries_.empty() && awaits_state(call.device)) fetch_ahead(call.device);
  const bool may_write = traits.opaque || traits.name == "set";
  for (const Entry& entry : use.entries_) {
    if (entry.is_blank || !(entry.is_written || may_write)) continue;
    const std::lock_guard lock(managed_mutex());
    entry.is_written ? entry.managed->forget_copy() : entry.managed->doubt_copy();
  }
  for (const Argument& argument : call.tensors) {
    if (traits.asynchronous && is_hooked(argument.impl())) lend(argument.impl());
  }
  {
    const Scoped running(running_kernels, running_kernels + 1);
    run();
  }
  for (Entry& entry : use.entries_) {
    if (!std::exchange(entry.is_blank, false)) continue;
    const std::lock_guard lock(managed_mutex());
    entry.managed->forget_copy();
  }
}

void manage(const std::shared_ptr<Manager>& manager, c10::TensorImpl& tensor, Managed::Kind kind) {
  if (!is_dense(tensor)) return;
  const c10::Storage& storage = tensor.unsafe_storage();
  const Entered entered(storage.device());
  std::shared_ptr<Managed> managed = Managed::find(storage_of(tensor));
  if (!managed) {
    if (size_of(*storage_of(tensor)) <= std::max(manager->min_size, kLeastManaged)) return;
    if (Engine* engine = entered.engine()) {
      StorageRecord* record = engine->storages.find(storage_of(tensor));
      if (record) engine->watch.expose(*record, false);
    }
    managed = entered.residency.add(storage, kind);
    managed->made_in_block = entered.engine() && kind == Managed::kWeight;
  }
  managed->manager = manager;
  managed->join(tensor, true);
}

// A weight that is cast or moved stays managed.
void follow_assignment(c10::TensorImpl& tensor) {
  const auto [before, is_given] = Managed::of(tensor);
  if (before && &before->storage() == storage_of(tensor)) return;
  Managed::leave(tensor);
  if (const auto manager = is_given ? before->manager.lock() : nullptr) {
    manage(manager, tensor, before->kind);
  }
}

// A pointer is good for as long as the tensor that gave it lives, so that tensor becomes one that
// keeps its storage in memory. If it is a mere alias, as from `.data`, the pointer may well outlive
// it: for the rest of the step, or for good if a step's own code took it.
bool on_access(c10::TensorImpl& tensor, bool for_pointer) {
  const std::shared_ptr<Managed> managed = Managed::find(storage_of(tensor));
  if (!managed) return false;
  const bool in_kernel = managed->locks && (running_kernels || at::in_parallel_region());
  if (in_kernel && managed->place == Managed::kHere) return true;
  const Intent intent = in_kernel ? Intent::kUnknown : host().intent(for_pointer);
  if (intent == Intent::kName || intent == Intent::kTrace) {
    const std::lock_guard lock(managed_mutex());
    managed->is_named = managed->is_named || !managed->is_held_by_python();
    return true;
  }
  ManagedUse use;
  use.add(storage_of(tensor));
  use.bring(false);
  if (in_kernel) return true;
  const Entered entered(managed->device);
  const bool is_given = Managed::of(tensor).second;
  const bool in_step = entered.engine() && entered.engine()->journal.in_step();
  managed->doubt_copy();
  managed->is_named = false;
  if (intent == Intent::kCopy) return is_given || !for_pointer;
  if (in_step || (is_given && for_pointer)) managed->stays = true;
  if (managed->owns_memory() && !managed->has_strangers(0)) {  // so that NumPy's mark shows
    c10::StorageImpl& storage = managed->storage();
    if (!storage.allocator()) storage.set_allocator(c10::GetAllocator(managed->device.type()));
    storage.set_resizable(true);
  }
  entered.residency.pin(*managed);
  return is_given || !for_pointer;
}

}  // namespace elbowroom
