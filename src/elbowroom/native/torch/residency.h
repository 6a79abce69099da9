// Which of one device's managed storages are in memory.
//
// In a block they go when the pool needs room, if that is cheaper for each byte than its own
// victim. A transfer costs only its toll while the step computes for long enough to hide it.
// Outside a block nothing measures memory, so they keep to the least that the last block left them.
//
// Every method needs `managed_mutex`, and the lock of any engine that it is given. With no engine,
// this thread has no block on the device.
#pragma once

#include "torch/use_order.h"

namespace elbowroom {

class Residency {
 public:
  // This one needs no lock.
  static Residency& on(c10::Device device);

  std::shared_ptr<Managed> add(const c10::Storage& storage, Managed::Kind kind);
  // `cost`: the modelled seconds of the step that has ended, if it ran a backward.
  void new_step(Engine& engine, std::optional<double> cost);

  // Starts the copy back of one that is away, and evicts for it. If it is only `ahead` of its use,
  // this gives false in place of a refusal.
  bool fetch(Managed& managed, Engine* engine, bool ahead, bool blank = false);
  // An operator or a replay is about to read a weight.
  void note(Managed& weight, Engine* engine);
  // A mapped file's pages are about to be read, which no allocation announces.
  void warm(Managed& managed, Engine* engine);
  void fetch_ahead(Engine* engine);
  // State that has just been updated starts on its way, if it had to go last time.
  void send_ahead(Managed& state, Engine* engine);
  // Frees at least `nbytes`, as far as each byte costs less than `rival`. Returns what it freed.
  Bytes evict(Engine* engine, Bytes nbytes, double rival);

  // Its address has to hold until the next step begins.
  void pin(Managed& managed) const {
    managed.pinned_in = step_;
    managed.was_resizable = managed.storage().resizable();
  }
  // The bytes that are kept in memory for the sake of a pointer, or of a tensor with no hooks.
  Bytes pinned(Engine& engine);

  Managed::Totals totals;

 private:
  // In the order in which they go.
  enum Rank : uint8_t { kEarly, kSent, kCopied, kFrozen, kUnsent, kLast, kKept };

  std::vector<std::shared_ptr<Managed>> all();
  Bytes here() const { return totals.here[Managed::kWeight] + totals.here[Managed::kState]; }
  bool is_pinned(const Managed& managed) const;
  Rank rank(const Managed& managed) const;
  double price(Managed& managed, Rank rank, Engine* engine, double& seconds);
  bool make_room(Bytes nbytes, Engine* engine, bool ahead);
  bool let_go(Managed& managed, Engine* engine);
  bool is_ready(Managed& managed);
  void fetch_state(Engine& engine);

  std::vector<std::weak_ptr<Managed>> all_;
  UseOrder order_;
  int64_t step_ = 0;
  int64_t horizon_ = 0;  // weights that are nearer than this are being fetched
  bool is_early_ = false;
  Bytes allowance_ = kUnlimited;
  Bytes headroom_ = 0;  // fetching state early leaves this free. It grows when it proves too little
  size_t next_state_ = 0;
  std::unordered_map<Store*, Speed> speeds_;  // of the stores that this step has used
  double step_cost_ = 0, moving_ = 0;         // modelled seconds: the last step's, and the tier's
};

}  // namespace elbowroom
