// Recognising a step that has run before.
//
// Each forward operator leaves a mark: a hash of what it is, of its results' sizes and of the
// values that it reads. A step that has had to evict is traced when its marks come a second time,
// and from then on it has a plan. A step follows a plan for as long as its marks agree.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "pool/trace.h"

namespace elbowroom {

struct KnownStep {
  std::vector<uint64_t> marks;
  std::shared_ptr<const Plan> plan;
  int64_t runs = 0;
  int64_t trace_after = 1;  // how many runs come before the one that is traced
  int64_t patience = 1;
  int misses = 0;        // how many of its latest runs in a row did not go as planned
  double caution = 1;    // its plan takes the tier to be this much slower than measured
  bool pressed = false;  // room had to be made in its last run
};

// How a step went, in modelled seconds.
struct StepOutcome {
  bool pressed = false;
  double recompute_cost = 0;
  double waited = 0;  // for its tier, as measured
};

using Planner = std::function<Plan(const Trace&)>;

// What one budget has learnt on one device and one thread. It holds no tensor.
class Plans {
 public:
  explicit Plans(Planner planner) : planner_(std::move(planner)) {}

 private:
  friend class Follower;

  bool wants_trace(const KnownStep& step) const;
  void remember(const std::shared_ptr<KnownStep>& step);

  Planner planner_;
  std::vector<std::shared_ptr<KnownStep>> known_;  // the latest first
  int64_t wasted_ = 0;                             // plans made, less steps that followed one
};

// Compares one running step with the known ones.
class Follower {
 public:
  explicit Follower(std::shared_ptr<Plans> plans);

  // Returns whether that has changed the plan, or whether a trace is wanted.
  bool mark(uint64_t mark);
  const Plan* plan() const { return plan_.get(); }
  bool wants_trace() const { return wants_trace_; }
  size_t length() const { return marks_.size(); }
  // The step's backward has ended, and its last mark has been made. It may have no trace.
  void finish(const StepOutcome& outcome, const Trace* trace);

 private:
  void choose();

  std::shared_ptr<Plans> plans_;
  std::vector<std::shared_ptr<KnownStep>> candidates_;
  std::vector<uint64_t> marks_;
  std::shared_ptr<const Plan> plan_;
  bool wants_trace_ = true;
};

}  // namespace elbowroom
