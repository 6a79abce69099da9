// The blocks that are open on one pool. Every ceiling of each of them holds.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "pool/ceilings.h"
#include "pool/event_log.h"

namespace elbowroom {

class Tier;

// One block on one device. The first ceiling is the one that the report shows.
struct Account {
  virtual ~Account() = default;

  std::vector<std::shared_ptr<Ceiling>> ceilings;
  std::shared_ptr<Gauge> tensors;  // the bytes that the block has added
  std::shared_ptr<Tier> tier;
  Bytes min_size = 0;
  bool enforced = true;  // false until this is known to be the device that the block computes on

  Work work;
  int64_t evictions = 0, recomputed_ops = 0, planned_steps = 0;
  Bytes packed_bytes = 0, offloaded_bytes = 0;
};

class Accounts {
 public:
  struct Refusal {
    Account* account;
    Breach breach;
  };

  const std::vector<std::shared_ptr<Account>>& all() const { return accounts_; }
  bool empty() const { return accounts_.empty(); }
  Account& innermost() const { return *accounts_.back(); }

  void add(std::shared_ptr<Account> account);
  void remove(const Account& account);
  // Call after a change to the settings of one.
  void update();
  void new_step();

  // Evicts until `nbytes` fit under every ceiling.
  std::optional<Refusal> admit(Bytes nbytes, const Evict& evict);
  std::optional<Refusal> overshoot();
  bool fits(Bytes nbytes) const;
  bool spares(Bytes nbytes) const;
  void allocated(const void* address, Bytes nbytes);
  // Returns whether evicting is allowed to answer it.
  bool allocation_failed();
  void trace_rooms(std::vector<Bytes>* rooms);

  void set_managed_bytes(Bytes nbytes);
  void count_managed_eviction(Bytes nbytes);
  void count_operator(double cost);
  // Stops a step that fits only by recomputing nearly everything at every operator.
  std::optional<Refusal> count_replay(double cost, Bytes need);

  // Whether the ceiling that wants room, or else any, counts more than what its block has added.
  bool counts_all = false;
  Bytes min_size = 0;
  Bytes spare = 0;  // left free where possible, so that a value can be packed
  Work step;

 private:
  struct Entry {
    Account* account;
    Ceiling* ceiling;
    size_t index;
    bool counts_all;
  };

  static Refusal refusal(const Entry& entry, Breach breach);

  std::vector<std::shared_ptr<Account>> accounts_;
  std::vector<Entry> ceilings_;  // those that are enforced
  std::vector<Gauge*> gauges_;
  double soft_allowance_ = 0;
};

}  // namespace elbowroom
