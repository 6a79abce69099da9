#include "torch/card.h"

#include <c10/core/AllocatorConfig.h>

#include <bit>

namespace elbowroom {
namespace {

constexpr Bytes kCardMiB = 1 << 20;

// Gives the highest count since it was last asked. A peak that has moved shows one in between.
class PeakWatch {
 public:
  explicit PeakWatch(CardAllocations::Count count) : mark_(count.peak) {}
  Bytes highest(CardAllocations::Count count) {
    return count.peak > std::exchange(mark_, count.peak) ? count.peak : count.now;
  }

 private:
  Bytes mark_;
};

// The allocated bytes above those on entry.
class AllocatedBytes final : public Gauge {
 public:
  explicit AllocatedBytes(std::shared_ptr<CardAllocations> card)
      : card_(std::move(card)), start_(card_->allocated.now), peaks_(card_->allocated) {
    margin = kCardMiB;  // for digests, and for thrust, which goes round the hook
  }

  Bytes level() override { return card_->allocated.now - start_; }
  Bytes settle(Bytes /*size*/) override {
    poll();
    return level();
  }
  void poll() override {
    card_->refresh();
    allocated(nullptr, 0);
  }
  void allocated(const void* /*address*/, Bytes /*nbytes*/) override {
    saw(peaks_.highest(card_->allocated) - start_);
  }

 private:
  std::shared_ptr<CardAllocations> card_;
  Bytes start_;
  PeakWatch peaks_;
};

// Cached blocks serve later requests, so room is judged by the allocated bytes, with a margin for
// fragmentation. Under a hard limit Python caps the allocator itself, which then gives its cache
// back before it would pass the limit, and throws if that is not enough.
class ReservedBytes final : public Gauge {
 public:
  ReservedBytes(std::shared_ptr<CardAllocations> card, std::function<void()> trim)
      : card_(std::move(card)), trim_(std::move(trim)), peaks_(card_->reserved) {
    margin = 64 * kCardMiB;
    stride = 32 * kCardMiB;
  }

  bool counts_all() const override { return true; }
  Bytes level() override { return card_->reserved.now; }
  Bytes shortfall(Bytes size, Bytes nbytes) override {
    const Bytes missing = card_->allocated.now + nbytes - size;
    return level() > size ? std::max(missing, level() - size) : missing;
  }
  Bytes settle(Bytes size) override {
    poll();
    if (level() > size && trim_) {
      trim_();
      poll();
    }
    return level() > size ? level() : card_->allocated.now;
  }
  void poll() override {
    card_->refresh();
    allocated(nullptr, 0);
  }
  void allocated(const void* /*address*/, Bytes /*nbytes*/) override {
    saw(peaks_.highest(card_->reserved));
  }
  // The allocator has just given back what it could, so the rest of its cache is fragments.
  void allocation_failed() override {
    poll();
    surprise = std::max(surprise, level() - card_->allocated.now);
  }

 private:
  std::shared_ptr<CardAllocations> card_;
  std::function<void()> trim_;
  PeakWatch peaks_;
};

}  // namespace

CardAllocations::CardAllocations(c10::DeviceAllocator& allocator, c10::DeviceIndex index,
                                 std::atomic<int64_t>& serials)
    : allocator_(allocator), index_(index), serials_(serials) {}

// Sizes are multiples of 512, and a large block is not split for a remainder of up to 1 MiB.
// `roundup_power2_divisions` and `max_split_size_mb` in PYTORCH_ALLOC_CONF raise the two figures.
Bytes CardAllocations::rounded(Bytes nbytes) const {
  using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
  constexpr size_t kLeastGrain = 512;
  const auto asked = static_cast<size_t>(nbytes);
  const size_t parts = Config::roundup_power2_divisions(asked);
  const size_t grain = std::max(parts > 1 ? std::bit_floor(asked) / parts : 0, kLeastGrain);
  const size_t size = (asked + grain - 1) / grain * grain;
  const size_t remainder =
      size < Config::max_split_size() ? kCardMiB : Config::max_non_split_rounding_size();
  return static_cast<Bytes>(size > kCardMiB ? size + remainder : size);
}

void CardAllocations::add(c10::DataPtr& data, Bytes /*nbytes*/) {
  latest_[data.get()] = serials_++;
  refresh();
}

int64_t CardAllocations::serial_of(const void* address) const {
  const auto found = latest_.find(address);
  return found == latest_.end() ? 0 : found->second;
}

void CardAllocations::refresh() {
  const auto stats = allocator_.getDeviceStats(index_);
  allocated = {stats.allocated_bytes[0].current, stats.allocated_bytes[0].peak};
  reserved = {stats.reserved_bytes[0].current, stats.reserved_bytes[0].peak};
}

std::shared_ptr<Gauge> CardAllocations::tensors() {
  refresh();
  return std::make_shared<AllocatedBytes>(shared_from_this());
}

std::shared_ptr<Gauge> CardAllocations::process(std::function<void()> trim, bool /*watchful*/) {
  refresh();
  return std::make_shared<ReservedBytes>(shared_from_this(), std::move(trim));
}

}  // namespace elbowroom
