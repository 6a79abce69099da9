#include "pool/policy.h"

#include <algorithm>
#include <cmath>

namespace elbowroom {
namespace {

constexpr double kShelvesPerDoubling = 2;
constexpr size_t kLongestWalk = 64;
constexpr int64_t kPatience = 8;

double cost_once(Region& region, uint64_t visit) {
  Region& root = region.root();
  return std::exchange(root.visited, visit) == visit ? 0 : std::max(root.cost, 0.0);
}

// Of a recipe, and of all that is absent behind it.
double run_cost(Recipe& first, uint64_t visit) {
  std::array<Recipe*, kLongestWalk> found{&first};
  size_t count = 1;
  double own = 0, pending = 0;
  first.visited = visit;
  for (size_t index = 0; index < count; ++index) {
    Recipe& recipe = *found[index];
    if (recipe.pending) {
      pending += cost_once(*recipe.region, visit);
      continue;
    }
    own += recipe.cost;
    for (const Input& input : recipe.inputs) {
      const Value& source = *input.value;
      if (source.held || !source.recipe || source.recipe->visited == visit) continue;
      if (source.is_stored() || source.is_present()) continue;
      if (count == kLongestWalk) return 2 * own + pending;
      source.recipe->visited = visit;
      found[count++] = source.recipe.get();
    }
  }
  return own + pending;
}

}  // namespace

bool packs_cheaper(Value& value) {
  return value.packing.nbytes && value.recipe &&
         2 * value.packing.cost < run_cost(*value.recipe, new_visit());
}

double rebuilding_cost(Value& value) {
  if (!value.recipe) return kNever;
  if (packs_cheaper(value)) return 2 * value.packing.cost;
  const uint64_t visit = new_visit();
  double cost = run_cost(*value.recipe, visit);
  size_t walked = 0;
  for (Input* reader = value.readers; reader && walked++ < kLongestWalk; reader = reader->next) {
    cost += cost_once(*reader->recipe->region, visit);
  }
  return cost;
}

Victims::Victims(Purpose purpose, Price price)
    : purpose_(purpose),
      price_(std::move(price)),
      unpriced_(purpose),
      put_off_(purpose),
      patience_(kPatience) {}

bool Victims::reconsider() {
  const auto count = static_cast<int64_t>(put_off_.size());
  patience_ = kPatience + 2 * count;
  while (!put_off_.empty()) offer(put_off_.pop_any());
  return count > 0;
}

Value* Victims::take(int64_t position) {
  if (--patience_ < 0) reconsider();
  while (!unpriced_.empty()) {
    Value& value = unpriced_.pop_any();
    if (Shelf* shelf = shelf_for(value)) shelf->values.push(value, value.last_use);
  }
  while (true) {
    Shelf* best = nullptr;
    double least = kNever;
    for (auto& [_, shelf] : shelves_) {
      if (shelf.values.empty()) continue;
      const auto distance = static_cast<double>(std::abs(position - shelf.values.front_key()));
      if (const double score = shelf.price / (distance + 1); score < least) {
        least = score;
        best = &shelf;
      }
    }
    if (!best) return nullptr;
    const int64_t shelved_use = best->values.front_key();
    Value& value = best->values.pop();
    Shelf* now = shelf_for(value);
    if (!now) continue;
    if (now->price <= best->price && value.last_use <= shelved_use) return &value;
    now->values.push(value, value.last_use);
  }
}

Victims::Shelf* Victims::shelf_for(Value& value) {
  const double cost = price_(value);
  if (cost == kNever) return nullptr;
  const double per_byte = std::max(cost / static_cast<double>(value.nbytes), 1e-30);
  const int64_t index = std::llround(std::log2(per_byte) * kShelvesPerDoubling);
  if (auto found = shelves_.find(index); found != shelves_.end()) return &found->second;
  const double price = std::exp2(static_cast<double>(index) / kShelvesPerDoubling);
  return &shelves_.try_emplace(index, purpose_, price).first->second;
}

}  // namespace elbowroom
