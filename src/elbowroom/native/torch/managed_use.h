// The ways to a managed storage's bytes: an operator or a replay, which has them while it runs, and
// any other code, which has taken a pointer and does not say for how long.
#pragma once

#include "torch/calls.h"
#include "torch/managed.h"

namespace elbowroom {

// A transfer of less would be mostly overhead.
constexpr Bytes kLeastManaged = 64 << 10;

// Keeps storages in memory for as long as it lives.
class ManagedUse {
 public:
  ManagedUse() = default;
  ManagedUse(const ManagedUse&) = delete;
  ManagedUse& operator=(const ManagedUse&) = delete;
  ~ManagedUse();

  // False if it is not managed, and is passed over.
  bool add(const c10::StorageImpl* storage);
  // Brings back all that was added. If it is for a `step`, the next weights are fetched too.
  void bring(bool step);
  // Only starts that, as far as there is room.
  void bring_ahead();
  // Lets go of state that has been updated.
  void send();

  // Calls `run` with the call's tensors in memory.
  static void around(const Call& call, c10::function_ref<void()> run);

 private:
  struct Entry {
    std::shared_ptr<Managed> managed;
    bool is_read = true, is_written = false, is_replaced = false, is_blank = false;
  };

  void bring(Entry& entry, bool step);

  std::vector<Entry> entries_;
};

// From now on the tensor's bytes may wait in the manager's tier. Small ones are passed over.
void manage(const std::shared_ptr<Manager>& manager, c10::TensorImpl& tensor, Managed::Kind kind);
// A hooked tensor's `.data` has been assigned.
void follow_assignment(c10::TensorImpl& tensor);
// A hooked tensor is asked for its storage, or for a pointer. False if it needs its hooks no more.
bool on_access(c10::TensorImpl& tensor, bool for_pointer);

}  // namespace elbowroom
