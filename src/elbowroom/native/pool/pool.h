// Eviction and replay, for any framework.
//
// Invariant: every referenced value is held, packed, offloaded, or pending on a recipe whose inputs
// keep the same promise. So whatever autograd has saved can be rebuilt, and nothing else is kept:
// a value that no reference reaches dies when the program drops it, exactly as without a budget.
//
// To evict is to make a held value pending. To restore is to replay the pending recipes behind it,
// oldest first. A replay in program order needs no more room than that stretch of the program did,
// and no recursion.
#pragma once

#include <memory>
#include <vector>

#include "pool/accounts.h"
#include "pool/offload.h"
#include "pool/policy.h"

namespace elbowroom {

// What a framework does for the pool.
class Backend {
 public:
  virtual ~Backend() = default;
  // Calls `supersede` if the storage of a present value may no longer hold it. It is `going` to be
  // evicted, or else to be read by a replay.
  virtual void check(Value& value, bool going) = 0;
  // As `check`, when a pending recipe is about to rely on the value.
  virtual void vouch(Value& value) = 0;
  // Leaves the pool as the only holder of a held value. False if the program still has it.
  virtual bool isolate(Value& value) = 0;
  // Gives a held value a private copy of its storage.
  virtual void keep_copy(Value& value) = 0;
  // Memory that is no value of the pool's may be able to go too: managed weights and state.
  virtual bool has_managed() const { return false; }
  // Frees at least `nbytes` of that, as far as a byte costs less than `rival`. Returns how many.
  virtual Bytes evict_managed(Bytes /*nbytes*/, double /*rival*/) { return 0; }
  // Runs a recipe, and leaves each pending output holding its result. Expendable inputs are taken
  // out of their values first.
  virtual void replay(Recipe& recipe) = 0;
  // Makes the packed form of a held value. False if that cannot be done now.
  virtual bool pack(Value& value) = 0;
  // Leaves the value holding its unpacked bytes.
  virtual void unpack(Value& value) = 0;
  virtual void drop_packed(Value& value) = 0;
  virtual void evicted(Value& value) = 0;
  [[noreturn]] virtual void refuse(Account& account, const Breach& breach) = 0;
  // An evicted value cannot be rebuilt exactly.
  [[noreturn]] virtual void give_up(const char* why) = 0;
};

class Pool {
 public:
  // Bytes, for the event log and for traces.
  struct Totals {
    Bytes absent = 0;   // saved, and not in memory
    Bytes surplus = 0;  // in memory only because of the budget
    Bytes held = 0;     // of what the open blocks allocated
    Bytes traced = 0;   // in memory for the values of the trace
    Bytes away = 0;     // in the tier, and not in memory
  };

  explicit Pool(Backend& backend);

  // Keeps a present value available until it has been dropped as often.
  void save(Value& value);
  void drop(Value& value);
  // Makes a saved value held, for autograd to use.
  void restore(Value& value);
  // An operator has run, and `recipe` has its inputs. The caller adds the outputs.
  void record(Recipe& recipe);
  // Before a present value is overwritten, sees that no pending recipe needs its storage. Returns
  // the bytes that it copied for that. `copied` are those of earlier calls in this step.
  Bytes preserve(Value& value, Bytes copied);
  // Has a held value keep a copy of its storage from now on. There must be room.
  void keep_copy(Value& value);
  // The storage that held `old` holds `now` from here on. Handles follow it.
  void supersede(Value& old, Value& now);
  // Says that a value may have become evictable, or cheaper to evict.
  void offer(Value& value);
  void allow_packing(Value& value, Packing packing);
  void trace(Value& value, bool on);

  // Evicts until `nbytes` fit. If they cannot: refuses on the last try, and else returns false.
  bool make_room(Bytes nbytes, bool last_try = true);
  // Managed memory that can go is not held against a block that has just opened above its ceiling.
  void make_room_on_entry(const Account& account);
  // Frees at least `nbytes` if possible, and returns how many it freed.
  Bytes evict(Bytes nbytes);
  bool is_evictable(Value& value);

  // Values numbered from `first` on belong to the step that the plan is for.
  void follow(const Plan* plan, int64_t first);
  // Call after a change to the open blocks.
  void update_accounts();
  void new_step();

  Accounts accounts;
  Offloader offloader;
  Totals totals;
  int64_t clock = 0;       // rises with each recipe
  int64_t position = 0;    // where the program is: it falls again through backward
  int64_t loads = 0;       // in this step's backward
  bool pressed = false;    // room had to be made in this step
  bool finishing = false;  // what is under way cannot be stopped halfway, so nothing is refused

 private:
  friend class Offloader;

  void add_reference(Value& value);
  void remove_reference(Value& value);
  void free_unreferenced(std::vector<Ref<Value>>& todo);
  void set_held(Value& value, bool held);
  void set_packed(Value& value, bool packed);
  void book(Value& value);

  bool make_pending(Value& target);
  void start_waiting(Value& value);
  void stop_waiting(Value& value, std::vector<Ref<Value>>& unreferenced);
  void stop_waiting(Value& value);

  Value* next_victim();
  Bytes evict_managed(Bytes nbytes, Value* rival);
  Bytes try_evict(Value& value);
  bool set_aside(Value& value);
  bool pack_or_make_pending(Value& value);
  Bytes evict_packed(Bytes nbytes);

  bool rebuild(Value& target, bool last_try);
  std::vector<Ref<Recipe>> recipes_behind(Value& target);
  bool replay(Recipe& recipe, bool last_try);
  bool bring_back(Value& value, bool last_try);
  void count_replay(double cost, Bytes need);

  Backend& backend_;
  Evict evict_;
  Policy policy_;
  Victims victims_;
  Heap packed_{kMoving};
  bool replaying_ = false;
};

}  // namespace elbowroom
