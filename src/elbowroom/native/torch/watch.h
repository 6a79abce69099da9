// Knowing whether a storage still holds the value that a recipe read from it.
//
// Operators announce their writes. For all others, every storage that a recipe reads or makes is
// flagged (see Note [Flags]). A flag says nothing of a pointer that was taken before it was set, so
// a storage that has ever been without one is *doubted*: each recipe that reads it takes a digest,
// and its replay compares that. The storage's own digest tells a read from a write when a flag is
// lost, and shows a change while what depends on it can still be kept.
//
// Invariant: a value that a recipe reads with no digest lives in a flagged or digested storage, or
// in none.
#pragma once

#include "pool/pool.h"
#include "torch/handles.h"
#include "torch/storages.h"
#include "torch/streams.h"

namespace elbowroom {

class Watch {
 public:
  // `may_evict` is the engine's.
  Watch(Pool& pool, Storages& storages, Handles& handles, const Streams& streams, bool on_card,
        bool& may_evict)
      : on_card(on_card),
        pool_(pool),
        storages_(storages),
        handles_(handles),
        streams_(streams),
        may_evict_(may_evict) {}

  void new_step() { ++step_; }

  // Starts to guard a storage that a recipe is to read. False if that cannot be done. If it is
  // doubted, `read` is given the digest. With no `read`, the caller digests its result instead.
  bool guard(StorageRecord& record, const c10::TensorImpl& tensor, Digest* read);
  Digest digest_of(const c10::TensorImpl& tensor);
  // In a replay of the operator `name`.
  void require(const Digest& first, const c10::TensorImpl& again, const std::string& name) {
    if (first) comparisons_.require(first, digest_of(again), name);
  }
  void read_comparisons() { comparisons_.read_now(); }
  // Starts to guard a storage that a recipe has just made. `doubted`: it was allocated unseen.
  bool guard_result(StorageRecord& record, bool doubted = false);
  // Makes sure that the record's value is what the storage holds. `twice`: do not trust the flag.
  void look(StorageRecord& record, bool twice = false);
  // The storage is going where we cannot follow, perhaps only to be read.
  void expose(StorageRecord& record, bool for_good);
  // The storage is about to be overwritten, by a call that has no recipe for this reason so far.
  void before_write(StorageRecord& record, Reason why);
  // Its size or address may have changed.
  void after_write(StorageRecord& record);

  // For the pool.
  void check(TensorValue& value, bool going);
  void vouch(TensorValue& value);
  bool isolate(TensorValue& value);
  // Makes a storage that only the pool can reach the value's.
  void house(TensorValue& value, StorageRecord& record);
  // Takes a value's storage, for a replay to overwrite.
  static c10::Storage take(TensorValue& value);

  // The value is going back to the program.
  void unseal(TensorValue& value);
  // The last block has ended and its graph lives on, where no write will be announced.
  void leave(bool backward_ran, bool copy_inputs);
  // The records go on saying `flagged`, so any later look finds each storage exposed.
  void clear_flags();

  const bool on_card;
  Bytes copied = 0;  // since the graph began

 private:
  bool is_intact(const StorageRecord& record) const;
  void renew(StorageRecord& record, Reason why);
  Digest try_digest(const StorageRecord& record) const;
  void glance(StorageRecord& record, bool twice);
  bool start_watching(StorageRecord& record);
  void stop_watching(StorageRecord& record, bool digested);
  void copy_if_rewritable(StorageRecord& record);

  Pool& pool_;
  Storages& storages_;
  Handles& handles_;
  const Streams& streams_;
  bool& may_evict_;
  Comparisons comparisons_{streams_};
  int64_t step_ = 0;
};

}  // namespace elbowroom
