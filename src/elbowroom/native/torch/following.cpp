#include "torch/following.h"

#include "torch/engine.h"

namespace elbowroom {
namespace {

Event event_of(Event::Kind kind, int64_t handle, int value = 0) {
  Event event;
  event.kind = kind;
  event.handle = static_cast<int>(handle);
  event.value = value;
  return event;
}

}  // namespace

Following::Following(Pool& pool, Backend& backend, Storages& storages, int64_t first, bool detail,
                     bool from_start)
    : pool_(pool),
      storages_(storages),
      block_(std::static_pointer_cast<Block>(pool.accounts.all().back())),
      follower_(block_->plans),
      first_(first),
      detail_(detail),
      from_start_(from_start) {
  if (block_->store) waited_ = block_->store->waited();
  if (detail || follower_.wants_trace()) {
    tracer_ = std::make_unique<Tracer>(pool, backend, block_->tensors, first);
  }
  pool.follow(follower_.plan(), first);
}

void Following::number(Value& value) {
  if (value.number < first_) value.number = first_ + values_++;
}

void Following::mark(uint64_t hash, Bytes nbytes) {
  if (follower_.mark(hash, nbytes)) take_up_plan();
}

void Following::take_up_plan() {
  if (!follower_.wants_trace() && !detail_) tracer_ = nullptr;
  pool_.follow(follower_.plan(), first_);
  if (!follower_.plan()) return;
  for (const StorageRecord* record : storages_.live()) {
    if (record->current) pool_.offer(*record->current);
  }
}

int Following::traced(TensorValue& value) {
  number(value);
  const StorageRecord* record = value.home;
  const bool counted = record ? block_->counts(*record) : value.added;
  return tracer_->use(value, counted, record && record->parameter);
}

// A trace takes host memory. One that is only for the report goes before the step can lack that.
bool Following::crowds_step() const {
  constexpr Bytes kBytesPerMark = 2 << 10;
  if (!block_->engine || !block_->engine->device.is_cpu()) return false;
  const Bytes trace = kBytesPerMark * static_cast<Bytes>(length());
  return std::ranges::any_of(block_->ceilings, [&](const auto& ceiling) {
    return ceiling->gauge->counts_all() && ceiling->size &&
           ceiling->size - ceiling->gauge->level() + pool_.totals.held < trace;
  });
}

void Following::begin_operator(const Traits& traits) {
  hash_ = reinterpret_cast<uintptr_t>(&traits);
  if (tracer_ && !follower_.wants_trace() && crowds_step()) tracer_ = nullptr;
  if (!tracer_) return;
  block_->tensors->poll();
  other_ = tracer_->before_operator();
}

// A step that adds to gradients takes other memory than one that makes them.
void Following::read(StorageRecord& record, const at::Tensor& tensor) {
  TensorValue& value = record.value();
  if (value.number < first_) {
    number(value);
    const at::TensorBase& base = base_of(tensor);
    const bool trains = record.parameter && base.requires_grad() && base.is_leaf();
    hash_ = mix(hash_, trains && base.unsafeGetTensorImpl()->grad().defined());
  }
  hash_ = mix(hash_, value.number - first_);
}

void Following::end_operator(const Effects& effects) {
  Bytes made = 0;
  if (!in_backward_) {
    for (TensorValue* value : effects.made) {
      number(*value);
      made += value->nbytes;
    }
    for (const Effects::Write& write : effects.written) {
      if (write.after) number(*write.after);
    }
  }
  if (tracer_) trace_operator(effects);
  if (in_backward_) return;
  mark(mix(hash_, effects.made.size()), made);
  // They were offered before they had their numbers.
  for (const Effects::Write& write : effects.written) {
    if (write.after) pool_.offer(*write.after);
  }
}

void Following::trace_operator(const Effects& effects) {
  Event event;
  event.need = effects.need;
  event.cost = effects.cost;
  event.other = other_;
  if (in_backward_) return tracer_->add(std::move(event));
  if (effects.recipe) {
    event.replay = effects.recipe->need;
    for (const Input& input : effects.recipe->inputs) {
      event.inputs.push_back(traced(tensor_value(*input.value)));
    }
  }
  for (TensorValue* value : effects.made) event.made.push_back(traced(*value));
  for (const Effects::Write& write : effects.written) {
    if (!write.before || !write.after) continue;
    const bool was_traced = write.before->traced;
    const int after = traced(*write.after);
    const auto before = static_cast<int>(write.before->number - first_);
    if (write.fresh >= 0 && effects.recipe) {
      if (was_traced) tracer_->add(event_of(Event::kRelease, 0, before));
      event.other -= was_traced ? 0 : write.fresh;
      event.need += write.fresh;
      event.made.push_back(after);
    } else {
      event.written.emplace_back(was_traced || effects.recipe ? before : after, after);
    }
    tracer_->overwritten(*write.before);
  }
  tracer_->add(std::move(event));
}

void Following::allocation(Bytes nbytes) {
  constexpr Bytes kScalar = 16;
  if (!tracer_ || nbytes <= kScalar) return;
  Event event;
  event.need = nbytes;
  event.other = tracer_->before_operator();
  tracer_->add(std::move(event));
}

void Following::saved(Handle& handle) {
  if (in_backward_) return;
  const int64_t index = handles_++;
  handle.number = first_ + index;
  if (!handle.value) return;
  Bytes unseen = 0;  // made by no operator
  if (handle.value->number < first_) {
    unseen = handle.value->nbytes;
    number(*handle.value);
    pool_.offer(*handle.value);
  }
  if (tracer_) tracer_->add(event_of(Event::kSave, index, traced(*handle.value)));
  mark(handle.value->number - first_, unseen);
}

void Following::dropped(const Handle& handle) {
  if (tracer_ && handle.number >= first_) {
    tracer_->add(event_of(Event::kDrop, handle.number - first_));
  }
}

void Following::begin_backward(bool keeps_graph) {
  in_backward_ = true;
  mark(mix(handles_, keeps_graph));
  if (tracer_) tracer_->begin_backward();
}

void Following::loaded(const Handle& handle) {
  if (!in_backward_) return;  // the program has looked at a saved tensor
  ++pool_.loads;
  from_start_ = from_start_ && handle.number >= first_;
  if (!tracer_) return;
  block_->tensors->poll();
  tracer_->load(handle.number < first_ ? -1 : static_cast<int>(handle.number - first_));
}

void Following::finish() {
  mark(pool_.loads);
  const std::shared_ptr<Trace> trace = tracer_ ? tracer_->finish() : nullptr;
  tracer_ = nullptr;
  StepOutcome outcome{pool_.pressed, pool_.accounts.step};
  if (const auto& store = block_->store) {
    outcome.waited = (store->waited() - waited_) / store->pace->ratio();
    if (const auto capacity = trace ? store->capacity() : std::nullopt) {
      trace->tier = store->speed();
      trace->tier_bytes = *capacity;
    }
  }
  for (const auto& account : pool_.accounts.all()) {
    account->planned_steps += follower_.plan() != nullptr;
  }
  if (trace && detail_) log_trace(trace);
  follower_.finish(outcome, trace && trace->room ? trace.get() : nullptr);
}

void Following::log_trace(const std::shared_ptr<Trace>& trace) {
  block_->tensors->poll();
  const Bytes traced_level = block_->tensors->level();
  for (const auto& account : pool_.accounts.all()) {
    Block& block = block_of(*account);
    block.log.entangled = block.log.entangled || !from_start_;
    if (!block.detail) continue;
    StepLog& step = block.log.step();
    const Bytes level = block.shown().settle(block.ceilings.front()->size);
    step.trace = trace;
    step.overhead = std::max<Bytes>(level - traced_level, 0) + block.shown().margin;
    step.untraced = block.tensors->level() - traced_level;
  }
}

}  // namespace elbowroom
