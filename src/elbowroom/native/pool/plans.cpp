#include "pool/plans.h"

#include <algorithm>
#include <cmath>

namespace elbowroom {
namespace {

constexpr size_t kMostKnown = 32, kMostMarks = 400'000;
constexpr int64_t kMostWasted = 8;
constexpr int kMostMisses = 2;
constexpr double kCaution = 1.25;
// The share of the step's time by which a plan may be out of date.
constexpr double kLeeway = 0.02;

}  // namespace

// Shapes that seldom recur must not all pay for planning.
bool Plans::wants_trace(const KnownStep& step) const {
  return step.pressed && step.runs >= step.trace_after + wasted_;
}

void Plans::remember(const std::shared_ptr<KnownStep>& step) {
  ++step->runs;
  std::erase(known_, step);
  known_.insert(known_.begin(), step);
  size_t kept = 1, marks = step->marks.size();
  for (; kept < std::min(known_.size(), kMostKnown); ++kept) {
    marks += known_[kept]->marks.size();
    if (marks > kMostMarks) break;
  }
  known_.resize(kept);
}

Follower::Follower(std::shared_ptr<Plans> plans)
    : plans_(std::move(plans)), candidates_(plans_->known_) {
  if (!candidates_.empty()) marks_.reserve(candidates_.front()->marks.size());
  choose();
}

bool Follower::mark(uint64_t mark) {
  const size_t index = marks_.size();
  marks_.push_back(mark);
  const auto differs = [&](const auto& step) {
    return index >= step->marks.size() || step->marks[index] != mark;
  };
  if (!std::erase_if(candidates_, differs)) return false;
  const auto before = std::pair(plan_, wants_trace_);
  choose();
  return before != std::pair(plan_, wants_trace_);
}

void Follower::choose() {
  const auto wanted = [&](const auto& step) { return plans_->wants_trace(*step); };
  wants_trace_ = wants_trace_ && std::ranges::any_of(candidates_, wanted);
  const auto planned = std::ranges::find_if(candidates_, [](auto& step) { return !!step->plan; });
  plan_ = planned == candidates_.end() ? nullptr : (*planned)->plan;
}

void Follower::finish(const StepOutcome& outcome, const Trace* trace) {
  const auto step = candidates_.empty() ? std::make_shared<KnownStep>() : candidates_.front();
  if (candidates_.empty()) {
    step->marks = std::move(marks_);
    step->caution = kCaution;
  }
  const bool was_pressed = std::exchange(step->pressed, outcome.pressed);
  plans_->remember(step);
  if (!outcome.pressed) {
    // With room to spare there is nothing to choose, and the empty plan serves.
    if (!step->plan && step->runs > 1) step->plan = std::make_shared<Plan>();
  } else if (trace && wants_trace_ && was_pressed) {
    Trace cautious = *trace;
    if (cautious.tier) cautious.tier = cautious.tier->slowed(step->caution);
    step->plan = std::make_shared<Plan>(plans_->planner_(cautious));
    step->trace_after = kUnlimited;
    step->misses = 0;
    plans_->wasted_ = std::min(plans_->wasted_ + 1, kMostWasted);
  } else if (step->trace_after == kUnlimited) {
    plans_->wasted_ = std::max<int64_t>(plans_->wasted_ - 1, 0);
    const Plan& plan = *step->plan;
    const bool let_down = outcome.waited > plan.may_wait;
    const double drift = std::abs(outcome.recompute_cost - plan.recompute_cost);
    step->misses = let_down || drift > kLeeway * plan.step_cost ? step->misses + 1 : 0;
    if (step->misses < kMostMisses) return;
    // The plan no longer serves. If the next does no better, the wait for a third is longer.
    if (let_down) step->caution *= kCaution * kCaution;
    step->trace_after = step->runs + step->patience - 1;
    step->patience = std::min(4 * step->patience, kUnlimited / 8);
  }
}

}  // namespace elbowroom
