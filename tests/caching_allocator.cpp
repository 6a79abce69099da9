// A stand-in for a card: a caching allocator over the CPU's memory, with the sizes and the rules of
// PyTorch's allocator for CUDA. It fragments, and throws when the card or its cap is reached.
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {

using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;

constexpr size_t kGrain = 512, kMiB = 1 << 20;
constexpr size_t kExpandableRange = 4096 * kMiB;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

size_t block_size(size_t nbytes) {
  const size_t parts = Config::roundup_power2_divisions(nbytes);
  const bool divides = parts > 1 && nbytes > kGrain * parts;
  return round_up(nbytes, divides ? std::bit_floor(nbytes) / parts : kGrain);
}

size_t page_size(bool small) { return (small ? 2 : 20) * kMiB; }

size_t segment_size(size_t size) {
  return size < 10 * kMiB ? page_size(size <= kMiB) : round_up(size, 2 * kMiB);
}

// A segment is reserved by the page. One that is not expandable is a single page.
struct Segment {
  char* start;
  size_t page;
  bool small;
  std::set<size_t> reserved;
};

struct Block {
  std::shared_ptr<Segment> segment;
  size_t size;
  bool free = true;
};

class Card final : public c10::DeviceAllocator {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;
  using Blocks = std::map<char*, Block>;

  static Card& get() {
    static Card& card = *new Card;
    return card;
  }

  // Blocks that are still in use are left where they are, and count no more.
  void renew(bool expandable) {
    const std::lock_guard lock(mutex_);
    emptyCache({});
    blocks_.clear();
    stats_ = {};
    expandable_ = expandable;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    char* address = nbytes ? take(block_size(nbytes)) : nullptr;
    return {address, address, raw_deleter(), c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* address) { get().give_back(static_cast<char*>(address)); };
  }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const std::lock_guard lock(mutex_);
    std::erase_if(blocks_, [&](const Blocks::value_type& entry) {
      const auto& [address, block] = entry;
      Segment& segment = *block.segment;
      const size_t offset = address - segment.start;
      std::erase_if(segment.reserved, [&](size_t page) {
        const size_t from = page * segment.page;
        if (!block.free || from < offset || from + segment.page > offset + block.size) return false;
        madvise(segment.start + from, segment.page, MADV_DONTNEED);
        stats_.reserved_bytes[0].decrease(segment.page);
        return true;
      });
      return segment.reserved.empty() && munmap(address, block.size) == 0;
    });
  }

  Stats getDeviceStats(c10::DeviceIndex /*device*/) override {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    std::memcpy(to, from, count);
  }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}

  size_t most = 0;  // reserved bytes

 private:
  char* take(size_t size) {
    const std::lock_guard lock(mutex_);
    auto found = place(size);
    if (found == blocks_.end()) {
      emptyCache({});
      found = place(size);
    }
    stats_.num_ooms += found == blocks_.end();
    TORCH_CHECK_WITH(OutOfMemoryError, found != blocks_.end(), "The card is out of memory.");
    auto& [address, block] = *found;
    const size_t rest = block.size - size;
    const bool always_splits = expandable_ || block.segment->small;
    if (always_splits ? rest > 0 : rest > kMiB && size < Config::max_split_size()) {
      blocks_[address + size] = {block.segment, rest};
      block.size = size;
    }
    block.free = false;
    count(address, static_cast<int64_t>(block.size));
    return address;
  }

  void give_back(char* address) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(address);
    if (found == blocks_.end()) return;
    found->second.free = true;
    count(address, -static_cast<int64_t>(found->second.size));
    join_next(found);
    if (found != blocks_.begin()) join_next(std::prev(found));
  }

  void join_next(Blocks::iterator left) {
    const auto right = std::next(left);
    if (right == blocks_.end() || right->second.segment != left->second.segment) return;
    if (!left->second.free || !right->second.free) return;
    left->second.size += right->second.size;
    blocks_.erase(right);
  }

  // A free block whose first `size` bytes are reserved: the best fit that reserves the least.
  Blocks::iterator place(size_t size) {
    auto best = blocks_.end();
    std::pair<size_t, size_t> least{SIZE_MAX, 0};
    for (auto one = blocks_.begin(); one != blocks_.end(); ++one) {
      if (!serves(one->second, size)) continue;
      const std::pair cost(missing_pages(*one, size).size(), one->second.size);
      if (cost < least) std::tie(best, least) = std::pair(one, cost);
    }
    if (best == blocks_.end()) best = add_segment(size);
    if (best == blocks_.end()) return best;
    Segment& segment = *best->second.segment;
    const std::set<size_t> pages = missing_pages(*best, size);
    if (!pages.empty() && !has_room(pages.size() * segment.page)) return blocks_.end();
    segment.reserved.insert(pages.begin(), pages.end());
    stats_.reserved_bytes[0].increase(pages.size() * segment.page);
    return best;
  }

  bool serves(const Block& block, size_t size) const {
    if (!block.free || block.size < size || block.segment->small != (size <= kMiB)) return false;
    if (expandable_) return true;
    if (size < Config::max_split_size()) return block.size < Config::max_split_size();
    return block.size < size + Config::max_non_split_rounding_size();
  }

  static std::set<size_t> missing_pages(const Blocks::value_type& entry, size_t size) {
    const Segment& segment = *entry.second.segment;
    const size_t offset = entry.first - segment.start;
    std::set<size_t> pages;
    for (size_t page = offset / segment.page; page * segment.page < offset + size; ++page) {
      if (!segment.reserved.contains(page)) pages.insert(page);
    }
    return pages;
  }

  Blocks::iterator add_segment(size_t size) {
    const bool small = size <= kMiB;
    const size_t page = expandable_ ? page_size(small) : segment_size(size);
    if (!has_room(round_up(size, page))) return blocks_.end();
    const size_t range = expandable_ ? kExpandableRange : page;
    void* mapped = mmap(nullptr, range, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(mapped != MAP_FAILED, "the host has no memory for a segment");
    char* start = static_cast<char*>(mapped);
    const auto segment = std::make_shared<Segment>(Segment{start, page, small, {}});
    return blocks_.emplace(start, Block{segment, range}).first;
  }

  bool has_room(size_t nbytes) const { return stats_.reserved_bytes[0].current + nbytes <= most; }

  void count(void* address, int64_t change) {
    auto& allocated = stats_.allocated_bytes[0];
    change > 0 ? allocated.increase(change) : allocated.decrease(-change);
    c10::reportMemoryUsageToProfiler(address, change, allocated.current,
                                     stats_.reserved_bytes[0].current, c10::kCPU);
  }

  std::recursive_mutex mutex_;
  Blocks blocks_;
  Stats stats_;
  bool expandable_ = false;
};

}  // namespace

extern "C" {

void plug_in(bool expandable) {
  Card::get().renew(expandable);
  c10::SetCPUAllocator(&Card::get(), /*priority=*/1);
}

void stop_at(size_t reserved) { Card::get().most = reserved; }

void empty_cache() { Card::get().emptyCache({}); }

// The fields of `Counts` in fake_card.py.
void read_counts(int64_t* counts) {
  const Card::Stats stats = Card::get().getDeviceStats(0);
  for (const int64_t count : {stats.allocated_bytes[0].current, stats.reserved_bytes[0].current,
                              stats.reserved_bytes[0].peak, stats.num_ooms}) {
    *counts++ = count;
  }
}

// As cuDNN asks for one. With `hooked` off, as thrust does.
const char* ask_for_workspace(size_t nbytes, bool hooked) {
  try {
    hooked ? c10::GetCPUAllocator()->allocate(nbytes) : Card::get().Card::allocate(nbytes);
    return "given";
  } catch (const c10::OutOfMemoryError&) {
    return "another algorithm";
  } catch (const std::exception& error) {
    static std::string message;
    return (message = error.what()).c_str();
  }
}
}
