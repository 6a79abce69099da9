#include "pool/event_log.h"

#include <algorithm>

namespace elbowroom {
namespace {

constexpr size_t kMostReadings = 512, kMostPhases = 8;
constexpr double kAsHeavy = 0.98;

Reading higher(const Reading& one, const Reading& other) {
  Reading found = other.level > one.level ? other : one;
  found.plain = std::max(one.plain, other.plain);
  return found;
}

}  // namespace

void PhaseLog::add(Reading reading) {
  reading.at = count++;
  if (reading.at % stride) {
    readings.back() = higher(readings.back(), reading);
    return;
  }
  if (readings.size() == kMostReadings) {
    for (size_t index = 0; index < kMostReadings / 2; ++index) {
      readings[index] = higher(readings[2 * index], readings[2 * index + 1]);
    }
    readings.resize(kMostReadings / 2);
    stride *= 2;
  }
  readings.push_back(reading);
}

void EventLog::begin_step() {
  heaviest_ = heavier();
  if (step_->trains) most_demand_ = std::max(most_demand_, step_->demand);
  step_ = std::make_shared<StepLog>();
  refused = nullptr;
  ++steps;
}

void EventLog::add(Phase name, Reading reading, bool replayed) {
  StepLog& log = *step_;
  log.trains = log.trains || name != Phase::kNoGraph;
  const size_t count = log.phases.size();
  if (count < kMostPhases && (!count || log.phases.back().name != name)) {
    log.phases.emplace_back().name = count + 1 < kMostPhases ? name : Phase::kLater;
  }
  if (replayed) {
    ++log.phases.back().replays;
    reading.plain = plain_;
  }
  plain_ = reading.plain;
  log.demand = std::max(log.demand, plain_);
  log.phases.back().add(reading);
}

void EventLog::raise_last(Bytes level) {
  if (step_->phases.empty()) return;
  Reading& last = step_->phases.back().readings.back();
  last.level = std::max(last.level, level);
}

void EventLog::refuse(std::vector<Kept> kept) {
  step_->kept = std::move(kept);
  refused = std::exchange(step_, std::make_shared<StepLog>());
}

// Of steps that are about as heavy, the latest: it is the one that follows a plan.
const std::shared_ptr<StepLog>& EventLog::heavier() const {
  if (heaviest_->trains != step_->trains) return step_->trains ? step_ : heaviest_;
  if (step_->phases.empty()) return heaviest_;
  const auto most = static_cast<double>(step_->trains ? most_demand_ : heaviest_->demand);
  return static_cast<double>(step_->demand) >= kAsHeavy * most ? step_ : heaviest_;
}

}  // namespace elbowroom
