// Frozen weights and optimizer state, whose bytes can wait in a tier while the program keeps them.
//
// The storage stays the same object, and only its data pointer changes. While it is away, that is
// an address of its own with no memory behind it, so libraries still tell tied weights by it. Its
// tensors are hooked (see Note [Hooked tensors]).
//
// Invariants: the bytes go only after the tier has confirmed a copy, and while only hooked tensors
// hold the storage. So whoever reads or writes them later has to pass a hook or an operator.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "torch/locks.h"
#include "torch/transfers.h"

namespace elbowroom {

// A budget's hold on what it manages. Once it is gone, each tensor comes back when it is next used.
class Manager {
 public:
  // Null if that device has no tier.
  using StoreFor = std::function<std::shared_ptr<Store>(std::string)>;

  Manager(StoreFor store_for, Bytes least);
  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;
  ~Manager();

  static bool any();
  // False in a forked child, which cannot reach the tier.
  bool is_ours() const;
  Store* store(c10::Device device);

  const Bytes min_size;

 private:
  StoreFor store_for_;
  std::unordered_map<c10::Device, std::shared_ptr<Store>> stores_;
  int born_;
};

// Guards all but the static methods of `Managed`. It is taken after an engine's lock.
EngineMutex& managed_mutex();

// One storage. Its hooked tensors own this, and so does the storage while it is away.
class Managed : public std::enable_shared_from_this<Managed> {
 public:
  enum Kind : uint8_t { kWeight, kState };
  enum Place : uint8_t { kHere, kAway, kIncoming };
  // Bytes by kind. What is incoming counts as here.
  struct Totals {
    std::array<std::atomic<Bytes>, 2> here{}, away{};
  };

  Managed(const c10::Storage& storage, Kind of, Totals& totals);
  Managed(const Managed&) = delete;
  Managed& operator=(const Managed&) = delete;
  ~Managed();

  static bool any();
  static bool any_away();
  static std::shared_ptr<Managed> find(const c10::StorageImpl* storage);
  // What a tensor has joined, and whether it is one that the budget was given, and no alias.
  static std::pair<std::shared_ptr<Managed>, bool> of(const c10::TensorImpl& tensor);
  static void leave(const c10::TensorImpl& tensor);
  // Hooks a tensor on this storage. It needs no lock.
  void join(c10::TensorImpl& tensor, bool is_given);
  // Makes it an ordinary storage again. It must be here.
  void retire();

  bool is_active() const;
  bool wants_gradient() const;
  // Whether it has a gradient, or the operator that is about to run in a step will give it one.
  bool is_trained(bool in_step) const;
  bool has_copy() const { return copy_ != nullptr; }
  // None unless it cannot have changed since it was last in the tier.
  Digest known_digest() const { return arrived_ && !doubted_ ? digest_ : Digest(); }
  const void* address() const { return address_of(storage()); }
  c10::StorageImpl& storage() const { return *weak_._unsafe_get_target(); }
  c10::Storage lock() const { return c10::Storage(weak_.lock()); }
  bool is_held_by_python() const;
  // Whether anything holds the storage but its hooked tensors and `known` other references.
  bool has_strangers(int known) const;
  // Whether nothing would miss its bytes.
  bool can_go(int known);
  // Whether the memory is this storage's alone to give up.
  bool owns_memory();

  // Starts the copy out, unless there is a good one. False if the tier has no room.
  bool send();
  // Frees the bytes once the copy has arrived. False if it has not.
  bool drop(int known);
  // Allocates, and starts the copy back unless it is to be `blank`.
  void fetch(bool blank = false);
  void collect();
  // Gives up what `fetch` has allocated.
  void recall();
  // Frees the bytes, of which the tier has a copy.
  void vacate();

  // It is about to be written.
  void forget_copy();
  // It may be written unseen, until it next can go.
  void doubt_copy();
  // It is about to be used on the current stream.
  void follow_stream();

  const Kind kind;
  const c10::Device device;
  const Bytes nbytes;
  std::weak_ptr<Manager> manager;
  std::atomic<Place> place = kHere;
  std::atomic<int> locks = 0;

  bool stays = false;          // a pointer to it may be kept for good
  int64_t pinned_in = -1;      // the last step in which one was taken for a while
  bool was_resizable = false;  // just before that
  bool is_named = false;       // its Python object is in use only as a name
  bool is_cold = false;        // it is a mapped file that has not been read yet
  bool was_away = false;       // since it was last written
  bool is_new = true;          // no step has used it
  bool made_in_block = false;  // inside a block
  bool has_trained = false;
  int64_t sent_in = -1;
  std::vector<int> visits;  // its places in the order of use

 private:
  void move_to(Place now);

  c10::weak_intrusive_ptr<c10::StorageImpl> weak_;
  Totals& totals_;
  std::vector<c10::TensorImpl*> tensors_;
  c10::Storage incoming_;
  std::unique_ptr<Stored> copy_;  // after it, so that a transfer is given up first
  Digest digest_;                 // of a weight's copy
  bool arrived_ = false, doubted_ = false, is_blank_ = false;
  const void* movable_at_ = nullptr;  // memory that may go, though no allocator gave it directly
  Bytes skew_ = 0;
  void* placeholder_ = nullptr;
  std::optional<c10::Stream> stream_;
};

}  // namespace elbowroom
