// The engine of one thread on one device: it joins the pool to PyTorch.
//
// It lives while a block is open or a handle is alive, so a graph can outlast its block. Three
// things drive it: the recorder (each operator), the allocator's hook, and autograd's handles.
#pragma once

#include <unistd.h>

#include <exception>
#include <memory>

#include "torch/calls.h"
#include "torch/deferral.h"
#include "torch/following.h"
#include "torch/journal.h"
#include "torch/locks.h"

namespace elbowroom {

class Engine final : public Backend, public std::enable_shared_from_this<Engine> {
 public:
  // Every entry takes one. It is not held while the program's kernels run. Under it the recorder
  // is off, and an allocation is counted but evicts nothing unless `may_evict` says so.
  class Lock {
   public:
    explicit Lock(Engine& engine) : Lock(engine, (engine.mutex_.lock(), std::adopt_lock)) {}
    Lock(Engine& engine, std::adopt_lock_t /*taken*/);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();
    bool is_outermost() const { return engine_.mutex_.is_outermost(); }
    bool could_evict() const { return could_evict_; }

   private:
    Engine& engine_;
    c10::impl::ExcludeDispatchKeyGuard recorder_off_;
    bool could_evict_;
  };

  // The operator whose kernel is running.
  struct Running {
    const Traits* traits = nullptr;
    std::optional<Bytes> base;  // the tensor bytes that are not its own
    Bytes need = 0;
    // A kernel may catch a refusal, and go on by another algorithm or with its library off.
    std::exception_ptr refusal;
    bool had_mkldnn = false;
  };

  Engine(c10::Device on, const Speeds& modelled);
  ~Engine() override;

  void open(const std::shared_ptr<Block>& block);
  // Unless the block has `failed` already, throws if it is found to have been over budget.
  void close(Block& block, bool failed);
  // A setting of an open block has changed.
  void reconfigure();
  // In a forked child, where no kernel may be run: stops managing, and takes the flags off.
  void abandon();
  // Whether this thread is in one of the engine's own callbacks.
  bool is_busy();

  c10::DataPtr allocate(Bytes nbytes, Allocate plain);
  void save(Handle& handle, const at::Tensor& tensor, Saving how);
  at::Tensor load(Handle& handle);
  // For a scan of the heap: what the handle holds, if that is in memory.
  at::Tensor peek(Handle& handle);
  void copy(const Handle& from, Handle& to);
  void drop(Handle& handle);
  // Destroys a handle. See Note [Late drops].
  static void discard(std::unique_ptr<Handle> handle);
  // For a write or a resize that the recorder does not see.
  void before_write(const c10::Storage& storage);
  void meet_weight(const at::Tensor& tensor);

  // The rest needs the lock.

  // Notices where a backward begins and ends. True in one.
  bool advance();
  // Begins to follow a step, if none is being followed.
  void follow();
  StorageRecord& record_of(const at::Tensor& tensor);
  void note(Note note);
  [[noreturn]] void refuse(Account& account, const Breach& breach) override;

  const c10::Device device;
  const Speeds speeds;
  const std::shared_ptr<Allocations> allocations;
  bool may_evict = true;
  Streams streams;
  Pool pool{*this};
  Storages storages{*allocations};
  Handles handles{pool};
  Watch watch{pool, storages, handles, streams, allocations->is_cached(), may_evict};
  Journal journal{device, pool, storages};
  Deferral deferral{*this};
  std::unique_ptr<Following> following;
  std::shared_ptr<StoreTier> tier;  // that of the innermost block that has one
  Running running;
  std::function<void()> uncap;  // while the pool is `finishing`: lets the allocator pass the limit

 private:
  void check(Value& value, bool going) override { watch.check(tensor_value(value), going); }
  void vouch(Value& value) override { watch.vouch(tensor_value(value)); }
  bool isolate(Value& value) override { return watch.isolate(tensor_value(value)); }
  void keep_copy(Value& value) override;
  bool has_managed() const override;
  Bytes evict_managed(Bytes nbytes, double rival) override;
  void replay(Recipe& recipe) override;
  bool pack(Value& value) override;
  void unpack(Value& value) override;
  void drop_packed(Value& value) override { tensor_value(value).packed_storage = {}; }
  void evicted(Value& value) override { journal.evicted(value); }
  [[noreturn]] void give_up(const char* why) override { cannot_recompute(why); }

  c10::DataPtr allocate_or_evict(Bytes nbytes, Allocate plain);
  bool search_addresses(const at::Tensor& tensor, StorageRecord& record);
  void drop_late();
  void update_blocks();
  void begin_graph();
  void end_backward();
  // `trained`: the modelled seconds of the step that has ended, if it ran a backward.
  void new_step(std::optional<double> trained = {});
  void cut_history();
  Bytes movable_bytes(const Block& block);

  EngineMutex mutex_;
  // Note [Late drops]
  // The lock's holder may be waiting for a tier's thread, on which the collector can free a graph.
  // So once there has been a tier, nobody waits to drop a handle: it is left for the holder.
  std::atomic<bool> has_had_tier_ = false;
  EngineMutex late_mutex_;
  std::vector<std::unique_ptr<Handle>> late_;
  bool in_backward_ = false, keeps_graph_ = false, has_graph_ = false;
  pid_t process_ = getpid();
  int latest_backward_ = -1;
  int64_t cut_at_ = 0, steps_ = 0;
};

}  // namespace elbowroom
