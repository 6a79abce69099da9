// How the pool makes room.
#include "pool/pool.h"

namespace elbowroom {

void Pool::update_accounts() {
  accounts.update();
  std::shared_ptr<Tier> tier;
  for (const auto& account : accounts.all()) {
    if (account->tier) tier = account->tier;
  }
  offloader.use(std::move(tier));
}

void Pool::new_step() {
  accounts.new_step();
  offloader.new_step();
  pressed = false;
  loads = 0;
}

void Pool::follow(const Plan* plan, int64_t first) {
  policy_ = plan ? plan->policy : Policy();
  offloader.follow(plan, first);
}

void Pool::offer(Value& value) {
  if (!value.held || !value.nbytes) return;
  if (offloader.offer(value) || value.recipe) victims_.offer(value);
}

void Pool::allow_packing(Value& value, Packing packing) {
  value.packing = packing;
  accounts.spare = std::max(accounts.spare, packing.nbytes + packing.scratch);
}

bool Pool::make_room(Bytes nbytes, bool last_try) {
  const auto no_room = accounts.admit(nbytes, evict_);
  if (no_room && !last_try) return false;
  if (finishing) return true;
  const auto overshoot = accounts.overshoot();
  if (const auto& refusal = no_room ? no_room : overshoot) {
    backend_.refuse(*refusal->account, refusal->breach);
  }
  return true;
}

void Pool::make_room_on_entry(const Account& account) {
  if (accounts.admit(0, evict_) || !account.offloaded_bytes) return;
  for (const auto& ceiling : account.ceilings) ceiling->gauge->start_afresh();
}

Bytes Pool::evict(Bytes nbytes) {
  pressed = true;
  Bytes freed = offloader.recall_fetched(nbytes);
  bool reconsidered = false;
  while (freed < nbytes) {
    if (const Ref<Value> victim{next_victim()}) {
      freed += evict_managed(nbytes - freed, victim.get());
      if (freed >= nbytes) offer(*victim);
      if (freed < nbytes) freed += try_evict(*victim);
    } else if (std::exchange(reconsidered, true) || !victims_.reconsider()) {
      freed += evict_managed(nbytes - freed, nullptr);
      freed += evict_packed(nbytes - freed);
      break;
    }
  }
  return freed ? freed : offloader.drain();
}

bool Pool::is_evictable(Value& value) {
  return value.held && value.nbytes > accounts.min_size && !value.locks && backend_.isolate(value);
}

Value* Pool::next_victim() {
  return offloader.has_tier() ? offloader.choose() : victims_.take(position, policy_.urgency);
}

Bytes Pool::evict_managed(Bytes nbytes, Value* rival) {
  if (!accounts.counts_all || !backend_.has_managed()) return 0;
  if (!rival) return backend_.evict_managed(nbytes, kNever);
  return backend_.evict_managed(nbytes,
                                offloader.price(*rival) / static_cast<double>(rival->nbytes));
}

Bytes Pool::try_evict(Value& value) {
  if (value.nbytes <= accounts.min_size) return 0;
  if (!is_evictable(value)) {
    victims_.put_off(value);
    return 0;
  }
  backend_.check(value, true);
  if (!value.held || !set_aside(value)) return 0;
  value.release();
  if (value.hold()) {  // a transfer, or another thread, has taken the storage meanwhile
    set_packed(value, false);
    stop_waiting(value);
    victims_.put_off(value);
    return 0;
  }
  set_held(value, false);
  if (value.offloaded) offloader.evicted(value);
  for (const auto& account : accounts.all()) {
    ++account->evictions;
    if (value.packed) account->packed_bytes += value.nbytes;
    if (value.offloaded) account->offloaded_bytes += value.nbytes;
  }
  backend_.evicted(value);
  return value.nbytes - (value.packed ? value.packing.nbytes : 0);
}

bool Pool::set_aside(Value& value) {
  if (offloader.has_tier() || value.offloaded) return offloader.set_aside(value);
  return pack_or_make_pending(value);
}

bool Pool::pack_or_make_pending(Value& value) {
  const Packing& packing = value.packing;
  if (value.pending || !packs_cheaper(value) || !accounts.fits(packing.nbytes + packing.scratch) ||
      !backend_.pack(value)) {
    return make_pending(value);
  }
  set_packed(value, true);
  accounts.step.recompute_cost += packing.cost;
  return true;
}

// The last resort: packed values go too, to be recomputed from the start.
Bytes Pool::evict_packed(Bytes nbytes) {
  Bytes freed = 0;
  while (!replaying_ && freed < nbytes && !packed_.empty()) {  // a replay counts on those it found
    const Ref<Value> value(&packed_.pop());
    bool pending = false;
    {
      const Scoped as_if_absent(value->packed, false);
      pending = make_pending(*value);
    }
    if (!pending) continue;
    set_packed(*value, false);
    freed += value->packing.nbytes;
  }
  return freed;
}

}  // namespace elbowroom
