// The process's resident size. It is slow to read, so between readings it is taken to grow by all
// that is allocated.
#pragma once

#include <chrono>
#include <functional>
#include <vector>

#include "pool/ceilings.h"

namespace elbowroom {

class Resident final : public Gauge {
 public:
  // The size of the live allocation at an address, or 0.
  using SizeAt = std::function<Bytes(const void*)>;

  // A gauge that is not `watchful` takes fewer readings.
  Resident(std::function<void()> trim, bool watchful, SizeAt size_at);

  bool counts_all() const override { return true; }
  Bytes level() override { return level_; }
  Bytes shortfall(Bytes size, Bytes nbytes) override;
  Bytes settle(Bytes size) override;
  void poll() override;
  void allocated(const void* address, Bytes nbytes) override;

 private:
  Bytes unpaged();

  std::function<void()> trim_;
  SizeAt size_at_;
  std::chrono::steady_clock::duration interval_;
  std::chrono::steady_clock::time_point read_at_;
  std::vector<const void*> young_;  // large allocations that may have no pages yet
  Bytes level_ = 0, bound_ = kUnlimited, mark_ = kUnlimited;
};

}  // namespace elbowroom
