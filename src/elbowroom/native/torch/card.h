// A card's caching allocator. Its blocks keep their own deleter, without which `record_stream`
// would pass them over, so its own counts are read instead. No peak counter is ever reset.
#pragma once

#include "torch/allocators.h"

namespace elbowroom {

class CardAllocations final : public Allocations,
                              public std::enable_shared_from_this<CardAllocations> {
 public:
  struct Count {
    Bytes now = 0, peak = 0;
  };

  CardAllocations(c10::DeviceAllocator& allocator, c10::DeviceIndex index,
                  std::atomic<int64_t>& serials);

  bool is_cached() const override { return true; }
  Bytes rounded(Bytes nbytes) const override;
  void add(c10::DataPtr& data, Bytes nbytes) override;
  void disown(const void* address) override { latest_.erase(address); }
  int64_t serial_of(const void* address) const override;
  void refresh() override;
  std::shared_ptr<Gauge> tensors() override;
  std::shared_ptr<Gauge> process(std::function<void()> trim, bool watchful) override;

  Count allocated, reserved;

 private:
  c10::DeviceAllocator& allocator_;
  c10::DeviceIndex index_;
  std::atomic<int64_t>& serials_;
  ska::flat_hash_map<const void*, int64_t> latest_;  // an address is not forgotten, only reused
};

}  // namespace elbowroom
