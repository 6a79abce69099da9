// One entry into a budget.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "pool/plans.h"
#include "torch/host.h"
#include "torch/transfers.h"

namespace elbowroom {

// Parts of a block that were not managed. torch/reports.py has the words.
enum Note : uint8_t {
  kOtherHooks = 1,
  kTransforms = 2,
  kNotDense = 4,
  kWholeGraph = 8,
  kCheckpoint = 16
};

// The gradients that a block has made or added to. It keeps none alive.
class Remains {
 public:
  Remains(const Storages& storages, int64_t first_serial, int64_t first_round, int latest_backward)
      : backward(latest_backward) {
    storages.for_each([&](const StorageRecord& record) {
      const bool ours = record.serial >= first_serial || record.written_in >= first_round;
      if (ours && record.why == Reason::kGradient) gradients_.push_back(record.weak);
    });
    std::ranges::sort(gradients_, {}, address);
  }

  bool contains(const c10::StorageImpl& storage) const {
    return std::ranges::binary_search(gradients_, &storage, {}, address);
  }
  bool is_outdated_by(const Remains& later) const {
    return std::ranges::all_of(gradients_, [&](const Weak& one) {
      return one.expired() || later.contains(*address(one));
    });
  }

  int backward;  // the number of its last pass

 private:
  using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;
  static const c10::StorageImpl* address(const Weak& one) { return one._unsafe_get_target(); }

  std::vector<Weak> gradients_;
};

// What a refusal says besides what is in memory.
struct Remedies {
  Bytes movable;       // saved, and a tier could take them
  Bytes pinned;        // managed, and kept in memory for a pointer
  Bytes avoidable;     // logits and their like, which `exact=False` would not make whole
  std::string making;  // the deferred tensor that was being made whole, if any
};

struct Block final : Account {
  static constexpr size_t kMostReordered = 32;

  // What the journal keeps for it.
  struct Levels {
    Bytes base = 0;     // its tensors as the step began
    Bytes unsaved = 0;  // what the program held beside the saved tensors, as backward began
    Bytes plain = 0;    // the most that they would have been without a budget, lately
    Bytes moved = 0;    // what fetching and dropping managed storages has added to its tensors
    Bytes new_gradients = 0;
    Bytes expected_gradients = 0;  // those that the weights met since the last step have yet to get
    Bytes working = 0;             // the most that a step has added beside those
    Bytes largest_weight = 0;
    Bytes counted_at = -1;
    Bytes managed_on_entry = -1;
    std::array<Bytes, 2> weights{}, gradients{};  // met since the last step; see `StepLog`
  };

  Gauge& shown() const { return *ceilings.front()->gauge; }
  // Its tensor bytes, had no managed storage moved.
  Bytes own_tensors() const { return tensors->level() - levels.moved; }
  bool counts(const StorageRecord& record) const { return record.serial >= first_serial; }

  std::shared_ptr<Engine> engine;  // until it is closed
  int64_t first_serial = 0, first_round = 0;
  bool detail = false, exact = true, is_open = false;
  bool failed = false, ran_backward = false;  // once it is closed
  bool wants_remains = false;
  std::shared_ptr<Remains> remains;  // then, if it ran a backward
  std::shared_ptr<Plans> plans;
  std::shared_ptr<Store> store;
  // Throws the user's error. It is given what is in memory.
  std::function<void(const Breach&, const std::vector<Kept>&, const Remedies&)> refuse;
  // If set: the block has named no device, and this moves it to the first accelerator it uses.
  std::function<void(c10::Device)> move;
  std::function<void()> on_close;

  bool training = false;  // something has been saved
  Bytes surprise = 0;     // what earlier blocks saw appear unannounced
  uint8_t notes = 0;
  int64_t row_ops = 0;
  std::vector<std::string> reordered;  // those of them that were not exact
  EventLog log;
  Levels levels;
  std::map<Reason, Bytes> kept_bytes;
};

inline Block& block_of(Account& account) { return static_cast<Block&>(account); }

}  // namespace elbowroom
