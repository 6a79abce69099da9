// Tells the open blocks' reports what an engine does. It changes no decision.
#pragma once

#include "torch/blocks.h"

namespace elbowroom {

class Journal {
 public:
  Journal(c10::Device device, Pool& pool, Storages& storages)
      : device_(device), pool_(pool), storages_(storages) {}

  // Something has been saved, and its backward is to come or under way.
  bool in_step() const { return in_step_; }
  bool has_detail() const { return detail_; }
  // It rises with each block and each step.
  int64_t round() const { return round_; }
  // 0 unless a block wants detail.
  int place() const { return detail_ ? host().place(round_) : 0; }

  // The open blocks have changed.
  void update();
  void begin_step();
  void begin_backward();
  void end_backward(bool keeps_graph);
  void end_step();
  void close(Block& block);

  // The step reads or saves a tensor that may be a weight.
  void meet(StorageRecord& record, const at::Tensor& tensor);
  void allocated() { put_off(0); }
  // The plain step would have this much more in memory, in results that are not made.
  void put_off(Bytes spared);
  void operated(int place) { read(place, false); }
  void saved(const StorageRecord& record);
  void evicted(const Value& value);
  // A managed storage has come or gone. `serial` is that of its allocation.
  void moved(int64_t serial, Bytes change);
  void replayed(int place, double cost);

  // What is in memory and counts against a block. `pinned`: nothing more can go. `running` is the
  // operator under way, with the bytes that it has taken.
  std::vector<Kept> census(Block& block, bool pinned, const char* running = nullptr,
                           Bytes taken = 0) const;
  void refused(Block& block, const std::vector<Kept>& kept);

  bool backward_ran = false;  // since the outermost block was entered

 private:
  template <class Visit>
  void for_each_block(const Visit& visit) const {
    for (const auto& account : pool_.accounts.all()) visit(block_of(*account));
  }
  void read(int place, bool replayed);
  void read(Block& block, int place, bool replayed) const;
  Placement placement(const Block& block) const;
  Bytes managed_bytes() const;
  Bytes unmanaged_tensors(const Block& block) const;
  void recount_weights(Block& block) const;
  void count_kept(Block& block) const;
  Reason reason(const StorageRecord& record, bool pinned) const;

  c10::Device device_;
  Pool& pool_;
  Storages& storages_;
  bool detail_ = false, in_step_ = false, in_backward_ = false;
  int64_t round_ = 0;  // each weight is counted once in one
  int64_t backward_serial_ = 0;
};

}  // namespace elbowroom
