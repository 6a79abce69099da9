#include "torch/watch.h"

#include "torch/internals.h"

namespace elbowroom {
namespace {

// A larger storage, such as a whole data set, gets a digest only if there is no other guard.
constexpr Bytes kMostToRead = 256 << 20;
constexpr Bytes kMostToDoubt = 32 << 20;
constexpr Bytes kReadOncePerBackward = 1 << 20;
constexpr Bytes kMostOfAWeightToCopy = 64 << 10;

// A resize may leave the flag in place.
bool is_intact(const StorageRecord& record) {
  c10::StorageImpl& storage = record.impl();
  return record.has_own_flag() && address_of(storage) == record.address &&
         size_of(storage) == record.nbytes;
}

bool has_readers(const StorageRecord& record) { return record.current && record.current->readers; }

}  // namespace

bool Watch::guard(StorageRecord& record, const c10::TensorImpl& tensor) {
  // A slice of a large input, as in a loop over time, does not pay for reading all of it. On a
  // card a comparison waits for the stream, so it is left until a replay depends on it.
  const bool slice = 4 * size_of(tensor) < record.nbytes;
  record.sliced = record.sliced || slice;
  look(record, record.doubted && !on_card_ && !slice);
  // Saving a checkpoint exposes every buffer. That must not count against them for ever.
  const bool first_use = std::exchange(record.used_in, step_) != step_;
  if (first_use) record.exposed = false;
  // An optimizer may have stepped a weight through a pointer that it keeps.
  const bool stale = first_use && record.parameter && !has_readers(record);
  if (record.flagged && !stale) return true;
  if (record.flagged) {
    record.digest = {};
  } else if (!start_watching(record)) {
    return false;
  }
  if (!record.digest && wants_digest(record)) take_digest(record);
  return true;
}

bool Watch::start_watching(StorageRecord& record) {
  if (!record.digest) after_write(record);
  if ((record.parameter || !record.exposed) && record.impl().resizable()) {
    record.set_flag();
  }
  record.exposed = !record.flagged;
  if (record.exposed && !record.parameter) return false;
  record.doubted = !record.parameter && record.nbytes <= kMostToDoubt;
  return true;
}

// Saving a checkpoint takes every weight's pointer. A card waits until the block evicts.
bool Watch::wants_digest(const StorageRecord& record) const {
  if (record.exposed || record.doubted) return true;
  return record.parameter && record.nbytes <= kMostToRead && (!on_card_ || vouched_);
}

bool Watch::guard_result(StorageRecord& record, bool doubted) {
  record.set_flag();
  record.used_in = step_;
  record.doubted = doubted && record.nbytes <= kMostToDoubt;
  if (record.doubted) take_digest(record);
  return record.flagged;
}

void Watch::look(StorageRecord& record, bool twice) {
  if (record.flagged && is_intact(record)) {
    if (!twice) return;
  } else if (record.flagged) {
    record.flagged = false;
    record.exposed = true;
  } else if (!record.digest) {
    return;
  }
  if (record.digest) {
    const Streams::OnMain stream(streams_);
    if (record.digest.matches(record.lock())) return storages_.notice_resize(record);
  }
  record.exposed = record.exposed || record.flagged;
  renew(record, Reason::kExposed);
}

void Watch::expose(StorageRecord& record, bool for_good) {
  stop_watching(record, has_readers(record));
  if (!for_good) return;
  record.exposed = record.stays = true;
  record.used_in = step_;
  if (record.current) record.current->movable = false;
}

void Watch::before_write(StorageRecord& record, Reason why) {
  if (has_readers(record)) {
    look(record, record.doubted);
    const Ref<TensorValue> value = record.current;
    if (value) copied += pool_.preserve(*value, copied);
  } else if (record.flagged && !is_intact(record)) {
    record.exposed = true;
  }
  renew(record, why);
}

void Watch::after_write(StorageRecord& record) {
  if (record.nbytes == size_of(record.impl())) return storages_.notice_resize(record);
  renew(record, record.current ? record.current->why : record.why);
}

// The storage has new contents, with no recipe so far and no guard.
void Watch::renew(StorageRecord& record, Reason why) {
  if (record.flagged) flag::clear(record.impl());
  record.flagged = record.sealed = record.doubted = false;
  record.digest = {};
  record.checked_in = -1;
  storages_.notice_resize(record);
  const Ref<TensorValue> old = std::exchange(record.current, {});
  const Reason before = old ? old->why : record.why;
  record.why = before == Reason::kGradient || before == Reason::kUnannounced ? before : why;
  if (!old) return;
  old->home = nullptr;
  if (!old->references) return;
  handles_.move(*old, record.value());
  pool_.supersede(*old, record.value());
}

void Watch::check(TensorValue& value) {
  if (value.is_copy || !value.home) return;
  StorageRecord& record = *value.home;
  if (record.flagged && !record.doubted) return look(record);
  // A large batch may be read in slices by thousands of replays, so it is read through once a
  // backward. A weight may be stepped meanwhile, and an activation written by a node.
  const int backward = backward_id();
  const bool settled =
      record.sliced && record.nbytes > kReadOncePerBackward && !record.parameter && !value.handles;
  const bool again = settled && backward != -1 && record.checked_in == backward;
  if (again && !record.flagged) return;
  look(record, record.doubted && !again);
  record.checked_in = backward;
}

// With a digest, a pointer that is taken later, only to read, does not lose the value.
void Watch::vouch(TensorValue& value) {
  vouched_ = true;
  check(value);
  if (value.is_copy || !value.home) return;
  StorageRecord& record = *value.home;
  if (record.digest || record.nbytes > kMostToRead) return;
  if (!record.parameter && isolate(value)) return;
  try {
    take_digest(record);
  } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): the flag still guards
  }
}

bool Watch::isolate(TensorValue& value) {
  if (value.is_copy || !value.home || !value.storage) return false;
  StorageRecord& record = *value.home;
  if (!record.sealed) record.sealed = handles_.let_go(value);
  return record.sealed;
}

void Watch::house(TensorValue& value, StorageRecord& record) {
  if (value.home) value.home->current = {};
  value.home = &record;
  value.storage = record.lock();
  record.current = Ref<TensorValue>(&value);
  record.flagged = flag::is_set(record.impl()) || record.set_flag();
  record.sealed = true;
  record.doubted = false;
  record.digest = {};
  record.place = value.place;
}

c10::Storage Watch::take(TensorValue& value) {
  if (StorageRecord* record = std::exchange(value.home, nullptr)) {
    flag::clear(record->impl());
    record->flagged = false;
    record->current = {};
  }
  value.is_copy = false;
  return std::exchange(value.storage, {});
}

void Watch::unseal(TensorValue& value) {
  if (!value.home) return;
  value.home->sealed = false;
  if (pool_.accounts.empty()) stop_watching(*value.home, value.readers != nullptr);
}

// Flags go from all that the program can reach, so that nothing of ours stays on it.
void Watch::leave(bool backward_ran, bool copy_inputs) {
  const std::vector<StorageRecord*> records = storages_.live();
  for (StorageRecord* record : records) {
    if (copy_inputs) copy_if_rewritable(*record);
  }
  for (StorageRecord* record : records) {
    if (record->current && record->current->held && isolate(*record->current)) continue;
    // After a forward alone, a later block may need to evict more for backward.
    if (const c10::Storage alive = record->lock()) {
      stop_watching(*record, has_readers(*record) || !backward_ran);
    }
  }
}

void Watch::clear_flags() {
  storages_.for_each([](const StorageRecord& record) {
    if (!record.flagged) return;
    if (const c10::Storage alive = record.lock()) flag::clear(record.impl());
  });
}

void Watch::take_digest(StorageRecord& record) {
  const Streams::OnMain stream(streams_);
  record.digest = Digest(record.lock(), on_card_);
}

void Watch::stop_watching(StorageRecord& record, bool digested) {
  if (record.flagged) look(record);
  if (record.flagged && !record.digest) {
    if (!digested) return renew(record, Reason::kExposed);
    take_digest(record);
  }
  if (record.flagged) flag::clear(record.impl());
  record.flagged = record.sealed = false;
  record.checked_in = -1;
}

// Plain PyTorch lets the program overwrite an unsaved input, and any through `.data`.
void Watch::copy_if_rewritable(StorageRecord& record) {
  const Bytes most = record.parameter || record.saved ? kMostOfAWeightToCopy : kMostToRead;
  if (!has_readers(record) || record.current->recipe || record.nbytes > most) return;
  const Ref<TensorValue> value = record.current;
  check(*value);
  if (!value->held || isolate(*value)) return;
  const Scoped locked(value->locks, value->locks + 1);
  if (!pool_.make_room(record.nbytes, false) || !value->held) return;
  const c10::Storage alive = value->storage;
  pool_.keep_copy(*value);
  renew(record, value->why);
}

}  // namespace elbowroom
