#include "torch/recorder.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <c10/core/InferenceMode.h>

#include "torch/drafts.h"
#include "torch/internals.h"

namespace elbowroom {
namespace {

class Operation {
 public:
  Operation(Engine& engine, Call& call) : engine_(engine), call_(call), traits_(call.traits) {}

  void run() {
    {
      const Engine::Lock lock(engine_);
      prepare();
    }
    try {
      draft_.run();
    } catch (const c10::OutOfMemoryError&) {  // from an allocation that went round the hook
      const Engine::Lock lock(engine_);
      const Finally clear([&] { let_go(); });
      settle();
      if (traits_.opaque || engine_.pool.accounts.empty()) throw;
      engine_.refuse(engine_.pool.accounts.innermost(), {Breach::kAllocator});
    } catch (...) {
      const Engine::Lock lock(engine_);
      const Finally clear([&] { let_go(); });
      settle();
      throw;
    }
    const Engine::Lock lock(engine_);
    const Finally clear([&] { let_go(); });
    const std::exception_ptr refusal = settle();
    if (refusal && !traits_.opaque) std::rethrow_exception(refusal);
    finish();
  }

 private:
  // Counts of references are not atomic, so ours are dropped under the lock.
  void let_go() {
    draft_.drop();
    flags_.restore();
    for (const Effects::Write& write : effects_.written) {
      StorageRecord* record = engine_.storages.find(write.storage.unsafeGetStorageImpl());
      if (record) record->written_by = nullptr;
    }
    effects_.written.clear();
  }

  void prepare() {
    const bool backward = engine_.advance();
    engine_.storages.tidy();
    why_ = why_not_record(backward);
    if (!why_ && (traits_.returns_new || traits_.writes)) engine_.follow();
    Following* following = engine_.following.get();
    if (following) following->begin_operator(traits_);
    if (engine_.tier) engine_.pool.offloader.send_planned();
    engine_.pool.make_room(0);
    if (!backward || !why_) place_ = engine_.journal.place();

    std::optional<Reason> unfollowed;
    if (traits_.opaque || !call_.dense) unfollowed = Reason::kUnknownOperator;
    if (engine_.streams.on_side()) unfollowed = Reason::kSideStream;
    marked_ = following && !backward;
    find_records(!why_ || marked_ || !engine_.journal.in_step(), unfollowed.has_value());
    if (unfollowed) why_ = unfollowed;
    try {
      if (!why_) why_ = draft_.begin();
      guard_arguments(unfollowed);
      if (engine_.tier && !unfollowed) {
        span_ =
            engine_.tier->store->pace->begin(engine_.device, traits_.arithmetic != Traits::kNone);
      }
    } catch (...) {
      let_go();
      throw;
    }
    engine_.running = {};
    engine_.running.traits = &traits_;
  }

  // Why this stretch of the program needs no recipes, if it does not.
  std::optional<Reason> why_not_record(bool backward) const {
    if (c10::GradMode::is_enabled()) {
      const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state();
      if (hooks.disabled_error_message) engine_.note(kTransforms);
      if (!hooks.stack.empty()) engine_.note(kOtherHooks);
      return {};
    }
    if (backward) return Reason::kGradient;
    if (!engine_.handles.any() || c10::InferenceMode::is_enabled()) return Reason::kNoGrad;
    return {};
  }

  bool is_ours(const c10::TensorImpl& tensor) const {
    return (call_.dense || is_dense(tensor)) && tensor.device() == engine_.device &&
           !tensor.is_wrapped_number();
  }

  void find_records(bool all, bool unfollowed) {
    for (Argument& argument : call_.tensors) {
      const c10::TensorImpl& tensor = argument.impl();
      if (!is_ours(tensor) || !(all || unfollowed || argument.written)) continue;
      if (argument.written && !engine_.storages.find(storage_of(tensor))) {
        draft_.unseen = storage_of(tensor);
      }
      argument.record = &engine_.record_of(*argument.tensor);
      if (marked_) engine_.following->read(*argument.record, *argument.tensor);
    }
  }

  void guard_arguments(std::optional<Reason> unfollowed) {
    Watch& watch = engine_.watch;
    const Reason why = why_.value_or(Reason::kUnknownOperator);
    if (traits_.storage >= 0 && call_.value(traits_.storage).isStorage()) {
      const c10::Storage storage = call_.value(traits_.storage).toStorage();
      StorageRecord* record = engine_.storages.find(storage.unsafeGetStorageImpl());
      if (record) overwrite(*record, why);
    }
    for (size_t index = 0; index < call_.tensors.size(); ++index) {
      const Argument& argument = call_.tensors[index];
      if (!argument.written || !argument.record) continue;
      Effects::Write* write = overwrite(*argument.record, why);
      const Bytes fresh = draft_ ? draft_.add_target(index) : -1;
      if (write) write->fresh = fresh;
    }
    for (const Argument& argument : call_.tensors) {
      if (unfollowed && argument.record) {
        watch.expose(*argument.record, traits_.asynchronous || unfollowed == Reason::kSideStream);
      } else if (!unfollowed && !argument.written) {
        flags_.add(argument.impl().unsafe_storage(), traits_);
      }
    }
  }

  // Null if the call overwrites that storage through another argument too.
  Effects::Write* overwrite(StorageRecord& record, Reason why) {
    if (std::exchange(record.written_by, this) == this) return nullptr;
    Effects::Write& write = effects_.written.emplace_back();
    write.storage = record.lock();
    record.written_in = engine_.journal.round();
    if (marked_ || draft_) write.before = Ref<TensorValue>(&record.value());
    engine_.watch.before_write(record, why);
    return &write;
  }

  // However the kernel has ended. Returns any refusal that it has met.
  std::exception_ptr settle() {
    const Engine::Running ran = std::exchange(engine_.running, {});
    effects_.need = ran.need;
    flags_.restore();
    for (Effects::Write& write : effects_.written) {
      StorageRecord* record = engine_.storages.find(write.storage.unsafeGetStorageImpl());
      if (!record) continue;
      engine_.watch.after_write(*record);
      if (write.before) write.after = Ref<TensorValue>(&record->value());
      if (write.fresh >= 0 || (draft_.unseen == &record->impl() && record->serial)) {
        record->label.maker = traits_.name.c_str();
      }
      if (write.after && !record->weight) write.after->place = record->place = place_;
    }
    if (ran.refusal) at::globalContext().setUserEnabledMkldnn(ran.had_mkldnn);
    return ran.refusal;
  }

  void finish() {
    if (draft_.was_disturbed()) {
      draft_.drop();
      why_ = Reason::kNotRepeatable;
    }
    adopt_results();
    effects_.cost = cost_.seconds(engine_.speeds, engine_.device.is_cpu());
    if (span_ && engine_.tier) {
      engine_.tier->store->pace->end(std::move(span_), engine_.device, effects_.cost);
    }
    engine_.pool.accounts.count_operator(effects_.cost);
    if (draft_) effects_.recipe = draft_.complete(effects_, place_);
    if (engine_.following && (marked_ || engine_.following->in_backward())) {
      engine_.following->end_operator(effects_);
    }
    engine_.journal.operated(place_);
    if (engine_.tier && backward_id() == -1) {
      engine_.pool.offloader.send_ahead(effects_.need, effects_.cost);
    }
  }

  void adopt_results() {
    const Reason why = why_.value_or(Reason::kUnknownOperator);
    Call::for_each_result(call_.stack, call_.first, [&](int place, const at::Tensor& result) {
      const c10::TensorImpl& tensor = *result.unsafeGetTensorImpl();
      if (!is_dense(tensor) || tensor.device() != engine_.device) return;
      if (engine_.storages.find(storage_of(tensor))) return;
      // A result that is another view of an argument was not allocated by this call.
      const bool is_new = !traits_.opaque && tensor.unsafe_storage().use_count() == 1;
      StorageRecord& record = is_new ? engine_.storages.add(tensor.unsafe_storage(), why)
                                     : engine_.storages.meet(tensor, why);
      record.label.assign(traits_.name.c_str(), tensor);
      record.place = place_;
      cost_.add_result(tensor);
      if (!draft_ && !marked_) return;
      effects_.made.push_back(&record.value());
      if (draft_) draft_.add_result(place, tensor);
    });
  }

  Engine& engine_;
  Call& call_;
  const Traits& traits_;
  std::optional<Reason> why_;  // it has no recipe
  Draft draft_{engine_, call_};
  Effects effects_;
  KeptFlags flags_{engine_.storages};
  Cost cost_{call_};
  std::unique_ptr<Pace::Span> span_;
  int place_ = 0;
  bool marked_ = false;
};

}  // namespace

void record_call(Engine& engine, Call& call) {
  engine.streams.capturing() ? call.run() : Operation(engine, call).run();
}

}  // namespace elbowroom
