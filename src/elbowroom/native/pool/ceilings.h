// Ways to measure memory, and the rules for staying under a level.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "pool/ref.h"

namespace elbowroom {

// One measure of memory, for one block.
class Gauge {
 public:
  virtual ~Gauge() = default;

  // As last known.
  virtual Bytes level() = 0;
  // Bytes to free so that `nbytes` more stay within `size`. Cheap while they clearly do.
  virtual Bytes shortfall(Bytes size, Bytes nbytes) { return level() + nbytes - size; }
  // Gives freed memory back as far as `size` calls for it, and returns the exact level.
  virtual Bytes settle(Bytes /*size*/) { return level(); }
  // Takes a reading, if this gauge has to.
  virtual void poll() {}
  virtual void allocated(const void* /*address*/, Bytes /*nbytes*/) { saw(level()); }
  // The allocator refused a request that this gauge had allowed.
  virtual void allocation_failed() {}
  // Whether it counts the whole process, and not only what the block adds.
  virtual bool counts_all() const { return false; }

  void start_afresh() {
    poll();
    high = crest = level();
  }
  void saw(Bytes seen) {
    high = std::max(high, seen);
    crest = std::max(crest, seen);
    top = std::max(top, seen);
  }

  Bytes margin = 0;    // room to leave free, where possible, for what passes no hook
  Bytes surprise = 0;  // the most of that seen at one time, which adds to the margin
  Bytes stride = 0;    // once room has to be made, make this much more
  Bytes high = 0;      // the highest level since a ceiling last asked
  Bytes crest = 0;     // since the event log did
  Bytes top = 0;       // and since an optimizer's step did
};

// Why a ceiling cannot be kept.
struct Breach {
  enum Kind : uint8_t { kNoRoom, kOvershoot, kAllocator, kHopeless };
  Kind kind = kNoRoom;
  Bytes level = 0;
  Bytes nbytes = 0;
  size_t ceiling = 0;  // its index in the account
};

struct Request {
  Bytes nbytes;  // refuse if this does not fit
  Bytes spare;   // evict until this much more does, if possible
};

// Frees at least so many bytes if it can, and returns how many it freed.
using Evict = std::function<Bytes(Bytes)>;

// Modelled seconds, and how many operators the program has run.
struct Work {
  double cost = 0;
  double recompute_cost = 0;
  int64_t operators = 0;
};

// One part in this many of the room is a ceiling's slack.
inline constexpr Bytes kSlackShare = 128;

// A level that must not be passed.
class Ceiling {
 public:
  Ceiling(std::shared_ptr<Gauge> measure, Bytes most);
  virtual ~Ceiling() = default;

  // Evicts until the request fits.
  virtual std::optional<Breach> admit(Request request, const Evict& evict);
  // Whether this much can be allocated with no eviction.
  virtual bool fits(Bytes nbytes) { return gauge->shortfall(size, nbytes) <= 0; }
  // The same, with no cause to evict afterwards.
  virtual bool spares(Bytes nbytes);
  // A level above the ceiling that has been seen since the last call.
  virtual std::optional<Breach> overshoot();
  virtual void new_step() {
    room_ = size;
    slack_ = 0;
  }
  // Replays have cost the step several times its own work.
  virtual void thrashing(Bytes /*need*/) {}

  std::shared_ptr<Gauge> gauge;
  Bytes size;
  Bytes peak = 0;
  Bytes managed_bytes = 0;  // what is not the block's, and could make room for it
  Bytes spare = 0;          // added to every request's
  bool evicts = true;       // false where the plain step is on trial
  std::function<void(Bytes)> on_admit;
  std::optional<Breach> refusal;  // the first, which the step may have caught

  // These belong to its account.
  Gauge* tensors = nullptr;
  const Work* work = nullptr;
  std::vector<Bytes>* rooms = nullptr;  // in a trace: what was left for tensors at each squeeze

 protected:
  Bytes wanted(Request request) const;
  virtual Bytes squeeze(Bytes under, Request request, const Evict& evict);

  Bytes room_;            // what is left for the block's tensors, as last seen
  bool promises_ = true;  // if not, an overshoot is only noted

 private:
  Bytes with_stride(Request request) const;

  // Once a step has had to evict, it runs at the ceiling. This much stays free where possible, for
  // what the worker threads of its kernels allocate: those have no block, and cannot evict.
  Bytes slack_ = 0;
  bool over_ = false;  // as `overshoot` last saw it
};

// What the device can give. It moves as other processes come and go, so it promises nothing.
class Capacity final : public Ceiling {
 public:
  Capacity(std::shared_ptr<Gauge> measure, std::function<Bytes()> read);
  void new_step() override { refresh(); }

 private:
  Bytes squeeze(Bytes under, Request request, const Evict& evict) override;
  void refresh();

  std::function<Bytes()> read_;
  std::chrono::steady_clock::time_point read_at_;
};

// A soft ceiling; a size of 0 is none. One that cannot be kept gives way for the rest of the step,
// in doubling strides, since evicting all at every operator would make the step quadratic.
class Threshold final : public Ceiling {
 public:
  Threshold(std::shared_ptr<Gauge> measure, Bytes most, std::function<void()> warn);
  std::optional<Breach> admit(Request request, const Evict& evict) override;
  bool fits(Bytes /*nbytes*/) override { return true; }
  bool spares(Bytes nbytes) override { return !size || Ceiling::spares(nbytes); }
  void new_step() override;
  void thrashing(Bytes need) override;
  void move(Bytes most);

 private:
  void give_way(Bytes nbytes, Bytes need);

  std::function<void()> warn_;
  bool warned_ = false;
  Bytes grace_ = 0, stride_ = 0;
};

// Finds the least memory in which a step can run, which a budget's own peak cannot tell. It starts
// at nothing, and rises only by what eviction cannot free.
class Ratchet final : public Ceiling {
 public:
  Ratchet(std::shared_ptr<Gauge> measure, std::vector<std::shared_ptr<Ceiling>> others);
  std::optional<Breach> admit(Request request, const Evict& evict) override;
  bool fits(Bytes /*nbytes*/) override { return true; }
  std::optional<Breach> overshoot() override { return {}; }

  std::vector<Bytes> levels;  // its size after each of the program's operators
  std::vector<Bytes> highs;   // the most that each of the others had to hold, by its own measure

 private:
  std::vector<std::shared_ptr<Ceiling>> others_;
  double allowance_ = 0;
};

}  // namespace elbowroom
