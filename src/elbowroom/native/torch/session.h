// The open blocks of one thread, and the three hooks that lead to their engines.
//
// The hooks are put in once and stay. On a thread with no open block, they only forward.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "torch/engine.h"

namespace elbowroom {

class Session : public std::enable_shared_from_this<Session> {
 public:
  static void install(OperatorTable table);
  // This thread's.
  static const std::shared_ptr<Session>& own();
  // The one that manages what this thread does now, or null. Autograd's threads work for another.
  static Session* current();

  // A block that is not open yet. `cards`: it may come to compute on one.
  std::shared_ptr<Block> make_block(c10::Device device, const Speeds& speeds, bool cards);
  // `owner` tells the blocks of one budget.
  void open(uintptr_t owner, const std::shared_ptr<Block>& block);
  void close(const std::shared_ptr<Block>& block, bool failed);
  // Puts another block in the place of an open one.
  void replace(const std::shared_ptr<Block>& block, const std::shared_ptr<Block>& other);
  // The thread has ended, or this is a forked child.
  void abandon();

  std::shared_ptr<Block> latest_of(uintptr_t owner) const;
  // Null if no block is for this device, and none can move there.
  std::shared_ptr<Engine> engine_for(c10::Device device);
  std::vector<std::shared_ptr<Engine>> engines() const;

 private:
  struct Entry {
    uintptr_t owner;
    std::shared_ptr<Block> block;
  };

  void update();

  std::vector<Entry> entries_;
  std::unordered_map<c10::Device, std::weak_ptr<Engine>> engines_;  // their handles may keep them
  mutable std::mutex mutex_;  // for `active_`, where another thread reads it or this one writes
  std::vector<std::shared_ptr<Engine>> active_;
  bool moving_ = false;
};

// Makes autograd give its saved tensors to `Session::current()`, unless other hooks want them.
void hook_autograd();
// What `SavedTensor.data` is for a handle: a tuple of a capsule, the tensor if that is in memory,
// and whether plain autograd would hand back that very object.
inline constexpr const char* kHandleCapsule = "elbowroom.handle";
// This thread's next backward node when its last operator ran.
uint64_t& node_at_last_operator();

}  // namespace elbowroom
