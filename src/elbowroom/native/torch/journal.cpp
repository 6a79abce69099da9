#include "torch/journal.h"

#include <c10/core/GradMode.h>

#include "torch/internals.h"
#include "torch/residency.h"

namespace elbowroom {
namespace {

void show_weights(Block& block) {
  StepLog& step = block.log.step();
  for (size_t older = 0; older < 2; ++older) {
    step.weights[older] = std::max(step.weights[older], block.levels.weights[older]);
    step.gradients[older] = std::max(step.gradients[older], block.levels.gradients[older]);
  }
}

bool is_away(const std::shared_ptr<Managed>& managed) {
  return managed && managed->place == Managed::kAway;
}

bool may_be_shed(const Managed& managed) {
  const std::lock_guard lock(managed_mutex());
  return managed.is_active() && !managed.stays &&
         !(managed.has_trained && managed.wants_gradient());
}

bool explains_itself(Reason why) {
  return why == Reason::kGradient || why == Reason::kCopy || why == Reason::kExisting ||
         why == Reason::kUnannounced || why == Reason::kPacked;
}

}  // namespace

void Journal::update() {
  detail_ = false;
  static std::atomic<int64_t> rounds = 0;
  round_ = ++rounds;
  for_each_block([&](Block& block) {
    detail_ = detail_ || block.detail;
    block.levels.weights = block.levels.gradients = {};
    block.levels.expected_gradients = 0;
    if (block.levels.managed_on_entry < 0) block.levels.managed_on_entry = managed_bytes();
  });
}

void Journal::begin_step() {
  in_step_ = true;
  for_each_block([&](Block& block) {
    if (Managed::any() && block.shown().counts_all()) recount_weights(block);
    block.log.begin_step();
    block.levels.base = block.own_tensors();
    block.levels.new_gradients = 0;
    show_weights(block);
  });
}

// Some of those that were met since the last step may have become managed.
void Journal::recount_weights(Block& block) const {
  block.levels.weights = {};
  storages_.for_each([&](const StorageRecord& record) {
    if (record.found_in != round_ || Managed::find(&record.impl())) return;
    block.levels.weights[0] += record.nbytes;
  });
}

void Journal::begin_backward() {
  in_backward_ = backward_ran = true;
  backward_serial_ = next_serial();
  for_each_block([&](Block& block) {
    block.tensors->poll();
    const Bytes level = block.own_tensors();
    block.levels.unsaved = level - block.levels.base - pool_.totals.held;
    if (block.detail && block.log.step().kept.empty()) block.log.step().kept = census(block, false);
    // Counting is linear, so a graph with many backwards is counted as it grows.
    if (level <= block.levels.counted_at) return;
    block.levels.counted_at = level + level / 8;
    count_kept(block);
  });
}

void Journal::end_backward(bool keeps_graph) {
  in_backward_ = false;
  Bytes made = 0;
  storages_.for_each([&](const StorageRecord& record) {
    if (record.why == Reason::kGradient && record.serial >= backward_serial_) made += record.nbytes;
  });
  for_each_block([&](Block& block) {
    ++block.log.step().backwards;
    block.levels.new_gradients += made;
  });
  if (!keeps_graph) end_step();
}

void Journal::end_step() {
  if (std::exchange(in_step_, false)) update();
}

void Journal::close(Block& block) {
  if (!block.log.steps) show_weights(block);
  if (block.kept_bytes.empty()) count_kept(block);
  for (const auto& ceiling : block.ceilings) ceiling->gauge->poll();
  block.log.raise_last(block.shown().crest);
}

// A leaf that the block made, as checkpointing or a gradient penalty does, is no weight.
void Journal::meet(StorageRecord& record, const at::Tensor& tensor) {
  const bool may_expect = c10::GradMode::is_enabled() && record.expected_in != round_;
  if (!may_expect && record.found_in == round_) return;
  const at::TensorBase& base = base_of(tensor);
  const bool trains = base.requires_grad() && base.is_leaf();
  if (may_expect && trains) {
    record.expected_in = round_;
    const Bytes gradient = base.unsafeGetTensorImpl()->grad().defined() ? 0 : record.nbytes;
    for_each_block([&](Block& block) { block.levels.expected_gradients += gradient; });
  }
  if (record.found_in == round_) return;
  if (!is_python_parameter(*base.unsafeGetTensorImpl()) && (record.serial || !trains)) return;
  record.weight = true;
  record.found_in = round_;
  const at::Tensor& gradient = trains ? base.unsafeGetTensorImpl()->grad() : at::Tensor();
  const bool has_gradient = gradient.defined() && is_dense(*gradient.unsafeGetTensorImpl());
  const StorageRecord* other =
      has_gradient ? storages_.find(storage_of(*gradient.unsafeGetTensorImpl())) : nullptr;
  const bool is_managed = Managed::find(&record.impl()) != nullptr;
  for_each_block([&](Block& block) {
    const bool all = block.shown().counts_all();
    if (!(all && is_managed)) block.levels.weights[!all && !block.counts(record)] += record.nbytes;
    block.levels.largest_weight = std::max(block.levels.largest_weight, record.nbytes);
    if (has_gradient) {
      const bool older = !all && !(other && block.counts(*other));
      block.levels.gradients[older] += size_of(*gradient.unsafeGetTensorImpl());
    }
    if (in_step_) show_weights(block);
  });
}

void Journal::put_off(Bytes spared) {
  for_each_block([&](Block& block) {
    const Bytes plain = block.own_tensors() + pool_.totals.absent - pool_.totals.surplus;
    block.levels.plain = std::max(block.levels.plain, plain + spared);
    if (in_step_) {
      const Bytes gradients = in_backward_ ? block.levels.expected_gradients : 0;
      block.levels.working =
          std::max(block.levels.working, block.own_tensors() - block.levels.base - gradients);
    }
    if (spared) block.log.step().evicts = true;
  });
}

void Journal::saved(const StorageRecord& record) {
  if (!detail_ || record.saved || record.weight || !record.serial) return;
  const int where = record.place ? record.place : place();
  for_each_block([&](Block& block) {
    if (block.detail) block.log.step().tallies[where].saved_bytes += record.nbytes;
  });
}

void Journal::evicted(const Value& value) {
  for_each_block([&](Block& block) {
    block.log.step().evicts = true;
    if (!block.detail) return;
    Tally& tally = block.log.step().tallies[value.place];
    ++tally.evictions;
    tally.evicted_bytes += value.nbytes;
  });
}

void Journal::moved(int64_t serial, Bytes change) {
  for_each_block([&](Block& block) {
    if (serial >= block.first_serial) block.levels.moved += change;
    block.log.step().evicts = block.log.step().manages = true;
  });
}

void Journal::replayed(int place, double cost) {
  for_each_block([&](Block& block) {
    block.log.step().evicts = true;
    if (!block.detail) return;
    Tally& tally = block.log.step().tallies[place];
    ++tally.recomputed_ops;
    tally.recompute_seconds += cost;
  });
  read(place, true);
}

void Journal::read(int place, bool replayed) {
  for_each_block([&](Block& block) { read(block, place, replayed); });
}

// A ceiling on what the block adds cannot tell which of the managed bytes it counts.
Placement Journal::placement(const Block& block) const {
  Placement found;
  found.tier_activations = pool_.totals.away;
  if (!Managed::any() || !block.shown().counts_all()) return found;
  const Managed::Totals& totals = Residency::on(device_).totals;
  found.weights = totals.here[Managed::kWeight];
  found.state = totals.here[Managed::kState];
  found.tier_weights = totals.away[Managed::kWeight];
  found.tier_state = totals.away[Managed::kState];
  return found;
}

// No storage announces its death, so the layers are worked out from what the step has added.
void Journal::read(Block& block, int place, bool replayed) const {
  Gauge& gauge = block.shown();
  Block::Levels& levels = block.levels;
  if (block.detail) block.tensors->poll();
  const Bytes tensors = block.own_tensors(), added = tensors - levels.base;
  const Bytes plain = std::max(std::exchange(levels.plain, -kUnlimited),
                               tensors + pool_.totals.absent - pool_.totals.surplus);
  const Placement placed = placement(block);
  const Bytes away = placed.tier_weights + placed.tier_state;
  if (away) block.log.step().evicts = true;
  if (away || placed.weights || placed.state) block.log.step().manages = true;
  Reading reading;
  reading.level = std::max(std::exchange(gauge.crest, 0), gauge.level());
  reading.plain = plain + gauge.level() - tensors + (gauge.counts_all() ? away : -levels.moved);
  reading.place = place;
  Phase phase = Phase::kForward;
  if (in_backward_) {
    phase = Phase::kBackward;
    const Bytes saved = std::max<Bytes>(pool_.totals.held + levels.unsaved, 0);
    reading.gradients =
        std::min(added - saved, levels.expected_gradients);  // the rest is not the weights'
    reading.activations = added - reading.gradients;
  } else if (in_step_) {
    reading.gradients = levels.new_gradients;
    reading.activations = added - reading.gradients;
  } else {
    phase = Phase::kNoGraph;
    reading.gradients = levels.new_gradients;
    block.log.floor = std::max(block.log.floor, plain);
  }
  block.log.add(phase, reading, placed, replayed);
}

Reason Journal::reason(const StorageRecord& record, bool pinned) const {
  if (const std::shared_ptr<Managed> managed = Managed::find(&record.impl())) {
    if (!pinned && pool_.accounts.counts_all && may_be_shed(*managed)) return Reason::kRoom;
    return managed->kind == Managed::kWeight ? Reason::kWeight : Reason::kState;
  }
  if (record.weight) return Reason::kWeight;
  const TensorValue* value = record.current.get();
  const bool referenced = value && value->references;
  const bool offloads = referenced && value->movable && pool_.offloader.has_tier();
  if (!(value && value->recipe) && (!offloads || (pinned && record.sealed))) {
    const Reason why = value ? value->why : record.why;
    if (record.saved || referenced || explains_itself(why)) return why;
    return why == Reason::kNoGrad && backward_ran ? Reason::kState : Reason::kInUse;
  }
  if (!referenced) return Reason::kInUse;
  if (record.nbytes <= pool_.accounts.min_size) return Reason::kSmall;
  return pinned ? Reason::kInUse : Reason::kRoom;
}

Bytes Journal::managed_bytes() const {
  if (!Managed::any()) return 0;
  const Managed::Totals& totals = Residency::on(device_).totals;
  return totals.here[Managed::kWeight] + totals.here[Managed::kState] +
         totals.away[Managed::kWeight] + totals.away[Managed::kState];
}

// A storage that has moved no longer tells who made it, so what has become managed since the block
// was entered is taken to be the block's.
Bytes Journal::unmanaged_tensors(const Block& block) const {
  return block.own_tensors() - std::max<Bytes>(managed_bytes() - block.levels.managed_on_entry, 0);
}

std::vector<Kept> Journal::census(Block& block, bool pinned, const char* running,
                                  Bytes taken) const {
  std::vector<Kept> kept;
  const bool everything = pinned && block.shown().counts_all();
  Bytes unlisted = unmanaged_tensors(block) - taken;
  storages_.for_each([&](const StorageRecord& record) {
    const bool is_freed = !size_of(record.impl());  // as FSDP frees its weights
    if (!record.nbytes || is_freed || !(everything || block.counts(record))) return;
    const std::shared_ptr<Managed> managed = Managed::find(&record.impl());
    if (block.counts(record) && !managed) unlisted -= record.nbytes;
    if (is_away(managed)) return;
    kept.push_back({record.nbytes, record.label.text(), reason(record, pinned), record.place,
                    record.address, in_backward_ && record.serial >= backward_serial_});
  });
  if (taken > 0) {
    kept.push_back({taken, c10::str("the results and workspace of ", running), Reason::kInUse, 0});
  }
  if (unlisted > 0) kept.push_back({unlisted, "buffers and scalars", Reason::kUnannounced, 0});
  return kept;
}

void Journal::count_kept(Block& block) const {
  std::array<Bytes, static_cast<size_t>(Reason::kSideStream) + 1> sums{};
  Bytes unlisted = unmanaged_tensors(block);
  storages_.for_each([&](const StorageRecord& record) {
    if (!block.counts(record)) return;
    const std::shared_ptr<Managed> managed = Managed::find(&record.impl());
    if (!managed) unlisted -= record.nbytes;
    if (!is_away(managed)) sums[static_cast<size_t>(reason(record, false))] += record.nbytes;
  });
  sums[static_cast<size_t>(Reason::kUnannounced)] += std::max<Bytes>(unlisted, 0);
  block.kept_bytes.clear();
  for (size_t index = 0; index < sums.size(); ++index) {
    if (sums[index]) block.kept_bytes[static_cast<Reason>(index)] = sums[index];
  }
}

void Journal::refused(Block& block, const std::vector<Kept>& kept) {
  show_weights(block);
  read(block, 0, true);
  --block.log.step().phases.back().replays;
  block.log.refuse(kept);
}

}  // namespace elbowroom
