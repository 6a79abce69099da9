#include "torch/residency.h"

#include "torch/engine.h"
#include "torch/signals.h"

namespace elbowroom {
namespace {

// This share of the weights is fetched ahead.
constexpr Bytes kAheadShare = 64;
// Transfers are hidden while they add up to this share of the step.
constexpr double kHiddenShare = 0.75;

// An engine holds the inputs of pending recipes, and brings them back for a replay.
int references_of(Engine* engine, const Managed& managed) {
  const StorageRecord* record = engine ? engine->storages.find(&managed.storage()) : nullptr;
  const TensorValue* value = record ? record->current.get() : nullptr;
  return value && value->storage && !value->handles && !value->is_copy ? 1 : 0;
}

}  // namespace

Residency& Residency::on(c10::Device device) {
  constexpr int kDevices = std::numeric_limits<c10::DeviceIndex>::max() + 2;
  static auto& each = *new std::array<Residency, kDevices>;
  return each.at(device.is_cpu() ? 0 : device.index() + 1);
}

std::shared_ptr<Managed> Residency::add(const c10::Storage& storage, Managed::Kind kind) {
  auto managed = std::make_shared<Managed>(storage, kind, totals);
  all_.push_back(managed);
  if (kind == Managed::kWeight) order_.forget();
  return managed;
}

std::vector<std::shared_ptr<Managed>> Residency::all() {
  std::erase_if(all_, [](const auto& one) { return one.expired(); });
  std::vector<std::shared_ptr<Managed>> found;
  found.reserve(all_.size());
  for (const auto& one : all_) {
    if (std::shared_ptr<Managed> managed = one.lock()) found.push_back(std::move(managed));
  }
  return found;
}

void Residency::new_step(Engine& engine, std::optional<double> cost) {
  const std::vector<std::shared_ptr<Managed>> found = all();
  order_.new_step(cost.has_value(), found);
  step_cost_ = cost.value_or(step_cost_);
  if (!engine.handles.any()) ++step_;
  Bytes managed_bytes = 0;
  for (const auto& managed : found) managed_bytes += managed->nbytes;
  engine.pool.accounts.set_managed_bytes(managed_bytes);
  const bool any_away = totals.away[Managed::kWeight] || totals.away[Managed::kState];
  if (!cost) allowance_ = any_away ? here() : kUnlimited;
  if (cost) headroom_ -= headroom_ / 16;
  horizon_ = 0;
  next_state_ = 0;
  moving_ = 0;
  speeds_.clear();
  for (const auto& managed : found) {
    if (managed->manager.expired() && managed->place == Managed::kHere && !managed->locks) {
      managed->retire();
    }
  }
}

bool Residency::make_room(Bytes nbytes, Engine* engine, bool ahead) {
  const Scoped early(is_early_, ahead);
  if (engine && ahead) return engine->pool.make_room(engine->allocations->rounded(nbytes), false);
  if (engine && engine->may_evict) return true;  // the allocation will
  // A signal's handler can come while the pool is at work, and is then treated as if outside.
  const Bytes over = engine ? nbytes : here() + nbytes - allowance_;
  return over <= 0 || evict(engine, over, kNever) >= over || !ahead;
}

bool Residency::fetch(Managed& managed, Engine* engine, bool ahead, bool blank) {
  const HeldSignals held;
  if (managed.place != Managed::kAway) return true;
  if (!make_room(managed.nbytes, engine, ahead)) return false;
  std::optional<Scoped<bool>> evicting;
  if (engine) evicting.emplace(engine->may_evict, engine->may_evict && !ahead);
  while (true) {
    try {
      managed.fetch(blank);
      break;
    } catch (const c10::OutOfMemoryError&) {
      if (ahead) return false;
      if (!evict(engine, managed.nbytes, kNever)) throw;
    }
  }
  if (engine) engine->journal.moved(next_serial(), managed.nbytes);
  return true;
}

void Residency::note(Managed& weight, Engine* engine) {
  if (order_.is_blank()) order_.new_step(false, all());
  order_.note(weight, backward_id() != -1);
  const bool in_step = engine && engine->journal.in_step();
  weight.is_new = weight.is_new && !in_step;
  weight.has_trained = weight.has_trained || weight.is_trained(in_step);
}

void Residency::warm(Managed& managed, Engine* engine) {
  if (std::exchange(managed.is_cold, false)) make_room(managed.nbytes, engine, true);
}

void Residency::fetch_ahead(Engine* engine) {
  if (const Bytes away = totals.away[Managed::kWeight]) {
    const auto next = order_.upcoming((away + totals.here[Managed::kWeight]) / kAheadShare);
    horizon_ = next.empty() ? 0 : order_.distance(*next.back()) + 1;
    for (const std::shared_ptr<Managed>& weight : next) {
      if (weight->place != Managed::kAway || !weight->is_active()) continue;
      const c10::Storage alive = weight->lock();
      if (alive && !fetch(*weight, engine, true)) return;
    }
  }
  if (engine && totals.away[Managed::kState] && backward_id() != -1) fetch_state(*engine);
}

// Into the room that backward frees.
void Residency::fetch_state(Engine& engine) {
  for (; next_state_ < all_.size(); ++next_state_) {
    const std::shared_ptr<Managed> state = all_[next_state_].lock();
    if (!state || state->kind != Managed::kState || state->place != Managed::kAway) continue;
    const c10::Storage alive = state->lock();
    if (!alive || !state->is_active()) continue;
    if (!engine.pool.accounts.spares(2 * state->nbytes + headroom_)) return;
    if (!fetch(*state, &engine, true)) return;
  }
}

void Residency::send_ahead(Managed& state, Engine* engine) {
  if (!std::exchange(state.was_away, false)) return;
  const HeldSignals held;
  if (is_pinned(state) || !is_ready(state)) return;
  if (state.can_go(references_of(engine, state)) && state.send()) state.sent_in = step_;
}

// NumPy marks a storage as not resizable. Its pointer lives no longer than the tensor that it
// keeps.
bool Residency::is_pinned(const Managed& managed) const {
  return managed.stays ||
         (managed.pinned_in == step_ && !(managed.was_resizable && !managed.storage().resizable()));
}

Bytes Residency::pinned(Engine& engine) {
  Bytes total = 0;
  for (const auto& one : all()) {
    const bool is_held = !one->locks && one->has_strangers(references_of(&engine, *one));
    if (one->place == Managed::kHere && (is_pinned(*one) || is_held)) total += one->nbytes;
  }
  return total;
}

Residency::Rank Residency::rank(const Managed& managed) const {
  if (managed.place == Managed::kAway || managed.locks || is_pinned(managed)) return kKept;
  if (managed.kind == Managed::kState) {
    if (managed.place == Managed::kIncoming) return kEarly;
    return !managed.has_copy() ? kUnsent : managed.sent_in == step_ ? kSent : kCopied;
  }
  // One that wants a gradient may yet be frozen, or belong to a model that is only evaluated.
  if (managed.wants_gradient()) {
    if (managed.has_trained) return kKept;
    if (managed.is_new) return kLast;
  }
  return order_.distance(managed) < horizon_ ? kLast : kFrozen;
}

bool Residency::is_ready(Managed& managed) {
  const std::shared_ptr<Manager> manager = managed.manager.lock();
  Store* store = manager && manager->is_ours() ? manager->store(managed.device) : nullptr;
  if (store && !speeds_.contains(store)) {
    store->renew();
    speeds_[store] = store->speed();
  }
  return store != nullptr;
}

// For each byte. `seconds` is given the time that the tier would be busy.
double Residency::price(Managed& managed, Rank rank, Engine* engine, double& seconds) {
  const std::shared_ptr<Manager> manager = managed.manager.lock();
  if (rank == kLast || !manager) return kNever;
  const Speed& speed = speeds_.at(manager->store(managed.device));
  const auto nbytes = static_cast<double>(managed.nbytes);
  // A weight is written once, and state in each step. A write is read back to be sure.
  const int transfers = rank == kUnsent ? 3 : 1;
  seconds = transfers * speed.latency +
            nbytes * (rank == kUnsent ? speed.write + 2 * speed.read : speed.read);
  const double step = std::max(step_cost_, engine ? engine->pool.accounts.step.cost : 0);
  const bool hidden = moving_ + seconds <= kHiddenShare * step;
  return (transfers * speed.toll(managed.nbytes) + (hidden ? 0 : seconds)) / nbytes;
}

Bytes Residency::evict(Engine* engine, Bytes nbytes, double rival) {
  struct Candidate {
    Rank rank;
    int64_t order;
    Managed* managed;
  };
  const std::vector<std::shared_ptr<Managed>> found = all();
  std::vector<Candidate> candidates;
  for (int64_t index = 0; index < std::ssize(found); ++index) {
    Managed& managed = *found[index];
    const Rank rank = this->rank(managed);
    if (rank == kKept || (rank == kLast && is_early_)) continue;
    const int64_t later = managed.kind == Managed::kWeight ? order_.distance(managed) : index;
    // Of what is on its way out, the first has been waited for longest.
    candidates.push_back({rank, rank == kSent ? index : -later, &managed});
  }
  // This is asked before each of the pool's evictions, and often gets no further than the first.
  const auto turn = [](const Candidate& one) { return std::pair(one.rank, one.order); };
  std::ranges::make_heap(candidates, std::greater(), turn);
  Bytes freed = 0;
  std::optional<HeldSignals> held;
  for (; !candidates.empty(); candidates.pop_back()) {
    std::ranges::pop_heap(candidates, std::greater(), turn);
    const auto& [rank, order, managed] = candidates.back();
    // A program that is still setting up has imports and data to come, which pass no hook.
    const bool sets_up = managed->is_new && managed->made_in_block && managed->device.is_cpu();
    if (freed >= nbytes && !sets_up) break;
    if (!is_ready(*managed)) continue;
    double seconds = 0;
    if (rank != kEarly && price(*managed, rank, engine, seconds) > rival) break;
    if (!held) held.emplace();
    if (!let_go(*managed, engine)) continue;
    freed += managed->nbytes;
    moving_ += seconds;
    if (rank == kEarly) headroom_ += managed->nbytes;
  }
  if (engine && freed) allowance_ = std::min(allowance_, here());
  return freed;
}

bool Residency::let_go(Managed& managed, Engine* engine) {
  const c10::Storage alive = managed.lock();
  if (!alive || managed.place == Managed::kAway) return false;
  int64_t serial = next_serial();
  if (managed.place == Managed::kIncoming) {
    managed.recall();
  } else {
    const int known = 1 + references_of(engine, managed);
    if (engine && !engine->allocations->is_cached()) {
      serial = engine->allocations->serial_of(managed.address());
    }
    if (!managed.can_go(known) || !managed.drop(known)) return false;
    if (engine) engine->pool.accounts.count_managed_eviction(managed.nbytes);
  }
  if (engine) engine->journal.moved(serial, -managed.nbytes);
  return true;
}

}  // namespace elbowroom
