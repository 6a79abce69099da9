#include "pool/accounts.h"

#include <algorithm>

namespace elbowroom {
namespace {

// Of recomputation to the step's own work.
constexpr double kHopelessRatio = 20, kSoftRatio = 2;
constexpr double kHopelessSeconds = 10;

}  // namespace

void Accounts::add(std::shared_ptr<Account> account) {
  accounts_.push_back(std::move(account));
  update();
}

void Accounts::remove(const Account& account) {
  for (const auto& ceiling : account.ceilings) ceiling->rooms = nullptr;
  std::erase_if(accounts_, [&](const auto& one) { return one.get() == &account; });
  update();
}

void Accounts::update() {
  ceilings_.clear();
  gauges_.clear();
  min_size = 0;
  counts_all = false;
  for (const auto& account : accounts_) {
    min_size = std::max(min_size, account->min_size);
    gauges_.push_back(account->tensors.get());
    for (size_t index = 0; index < account->ceilings.size(); ++index) {
      Ceiling& ceiling = *account->ceilings[index];
      ceiling.tensors = account->tensors.get();
      ceiling.work = &account->work;
      counts_all = counts_all || ceiling.gauge->counts_all();
      if (ceiling.gauge != account->tensors) gauges_.push_back(ceiling.gauge.get());
      if (!account->enforced) continue;
      ceilings_.push_back({account.get(), &ceiling, index, ceiling.gauge->counts_all()});
    }
  }
}

void Accounts::new_step() {
  step = {};
  soft_allowance_ = 0;
  spare = 0;
  for (const Entry& entry : ceilings_) entry.ceiling->new_step();
}

std::optional<Accounts::Refusal> Accounts::admit(Bytes nbytes, const Evict& evict) {
  for (const Entry& entry : ceilings_) {
    const Scoped asking(counts_all, entry.counts_all);
    if (auto breach = entry.ceiling->admit({nbytes, spare}, evict)) return refusal(entry, *breach);
  }
  return {};
}

std::optional<Accounts::Refusal> Accounts::overshoot() {
  std::optional<Refusal> found;
  for (const Entry& entry : ceilings_) {
    if (auto breach = entry.ceiling->overshoot(); breach && !found) found = refusal(entry, *breach);
  }
  return found;
}

bool Accounts::fits(Bytes nbytes) const {
  return std::ranges::all_of(ceilings_, [&](auto& entry) { return entry.ceiling->fits(nbytes); });
}

bool Accounts::spares(Bytes nbytes) const {
  const auto has_room = [&](auto& entry) { return entry.ceiling->spares(nbytes + spare); };
  return !ceilings_.empty() && std::ranges::all_of(ceilings_, has_room);
}

void Accounts::allocated(const void* address, Bytes nbytes) {
  for (Gauge* gauge : gauges_) gauge->allocated(address, nbytes);
}

bool Accounts::allocation_failed() {
  for (Gauge* gauge : gauges_) gauge->allocation_failed();
  return std::ranges::any_of(ceilings_, [](auto& entry) { return entry.ceiling->evicts; });
}

void Accounts::trace_rooms(std::vector<Bytes>* rooms) {
  for (const auto& account : accounts_) {
    for (const auto& ceiling : account->ceilings) ceiling->rooms = rooms;
  }
}

void Accounts::set_managed_bytes(Bytes nbytes) {
  for (const auto& account : accounts_) {
    for (const auto& one : account->ceilings)
      one->managed_bytes = one->gauge->counts_all() ? nbytes : 0;
  }
}

void Accounts::count_managed_eviction(Bytes nbytes) {
  for (const auto& account : accounts_) {
    ++account->evictions;
    account->offloaded_bytes += nbytes;
  }
}

void Accounts::count_operator(double cost) {
  step.cost += cost;
  for (const auto& account : accounts_) {
    account->work.cost += cost;
    ++account->work.operators;
  }
}

std::optional<Accounts::Refusal> Accounts::count_replay(double cost, Bytes need) {
  step.recompute_cost += cost;
  for (const auto& account : accounts_) {
    account->work.recompute_cost += cost;
    ++account->recomputed_ops;
  }
  if (step.recompute_cost > soft_allowance_ + kSoftRatio * step.cost) {
    soft_allowance_ += step.cost;
    for (const Entry& entry : ceilings_) entry.ceiling->thrashing(need);
  }
  if (empty() || step.recompute_cost <= std::max(kHopelessRatio * step.cost, kHopelessSeconds)) {
    return {};
  }
  return Refusal{&innermost(), {Breach::kHopeless}};
}

Accounts::Refusal Accounts::refusal(const Entry& entry, Breach breach) {
  breach.ceiling = entry.index;
  return {entry.account, breach};
}

}  // namespace elbowroom
