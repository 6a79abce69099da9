// What a block writes down as it runs, so that its heaviest step can be drawn.
//
// A step lasts from its first saved tensor to the first of the next. Readings are thinned as they
// come, and only two steps are held, so a block of any length keeps a bounded record.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pool/trace.h"

namespace elbowroom {

enum class Phase : uint8_t { kForward, kBackward, kNoGraph, kLater };

// planning/drawing.py reads these as bytes.
struct Reading {
  Bytes level = 0;
  Bytes plain = 0;      // the level without a budget
  Bytes gradients = 0;  // beside those that the step began with
  Bytes activations = 0;
  int64_t place = 0;
  int64_t at = 0;
};

// Where the bytes that a tier can take were, at one reading. This too is read as bytes.
struct Placement {
  bool operator==(const Placement&) const = default;

  Bytes weights = 0, state = 0;  // managed, and on the device
  Bytes tier_weights = 0, tier_state = 0, tier_activations = 0;
};

// Of each `stride` readings in a row it keeps the highest.
struct PhaseLog {
  void add(Reading reading, const Placement& placement);

  Phase name = Phase::kForward;
  std::vector<Reading> readings;
  std::vector<Placement> placements;  // one for each reading, or none while they are all zero
  int64_t count = 0, replays = 0, stride = 1;

 private:
  void thin();
};

// What became of the tensors that were made in one place.
struct Tally {
  Bytes saved_bytes = 0;
  int64_t evictions = 0;
  Bytes evicted_bytes = 0;
  int64_t recomputed_ops = 0;
  double recompute_seconds = 0;
};

// One storage in memory.
struct Kept {
  Bytes nbytes;
  std::string what;
  Reason reason;
  int place;
  const void* address = nullptr;
  bool is_passing = false;  // the running backward has made it
};

struct StepLog {
  std::vector<PhaseLog> phases;
  // What was there from its start: [0] is counted by the ceiling, and [1] is not. Weights that are
  // in the placements are left out.
  std::array<Bytes, 2> weights{}, gradients{};
  bool trains = false, evicts = false;
  bool manages = false;  // its ceiling counted managed storages
  // Where its tensors came to most, on the device and in the tier together.
  std::optional<std::pair<Reading, Placement>> fullest;
  Bytes demand = 0;  // its peak without a budget
  int backwards = 0;
  // The rest is for `detail`, or for a refusal.
  std::vector<Kept> kept;
  std::map<int, Tally> tallies;
  std::shared_ptr<Trace> trace;
  Bytes overhead = 0;  // what the ceiling counts beside the tensors of the trace
  Bytes untraced = 0;  // of that, the block's own: a trace counts only the innermost block's
};

class EventLog {
 public:
  StepLog& step() { return *step_; }
  // The heaviest step, or the one that was refused.
  const StepLog& shown() const { return refused ? *refused : *heavier(); }

  void begin_step();
  void add(Phase name, Reading reading, const Placement& placement, bool replayed);
  // The gauge may have seen a peak since the last operator.
  void raise_last(Bytes level);
  void refuse(std::vector<Kept> kept);

  int64_t steps = 0;
  Bytes floor = 0;         // the most tensor bytes while there was no graph
  bool entangled = false;  // a backward went into what another step saved, as a GAN's does
  std::shared_ptr<StepLog> refused;  // until another step begins

 private:
  const std::shared_ptr<StepLog>& heavier() const;

  std::shared_ptr<StepLog> step_ = std::make_shared<StepLog>(), heaviest_ = step_;
  Bytes most_demand_ = 0, plain_ = 0;
};

}  // namespace elbowroom
