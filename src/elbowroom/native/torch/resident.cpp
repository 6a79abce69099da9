#include "torch/resident.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach/mach.h>
#endif

#include <array>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace elbowroom {
namespace {

constexpr Bytes kHostMiB = 1 << 20;
constexpr Bytes kLargeAllocation = 256 << 10;
constexpr size_t kMostYoung = 64;

struct ResidentSize {
  Bytes now, mark;
};

#ifdef __APPLE__
using PageState = char;

ResidentSize read_resident() {
  mach_task_basic_info info{};
  mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
  task_info(mach_task_self(), MACH_TASK_BASIC_INFO, reinterpret_cast<task_info_t>(&info), &count);
  return {static_cast<Bytes>(info.resident_size), static_cast<Bytes>(info.resident_size_max)};
}
#else
using PageState = unsigned char;

ResidentSize read_resident() {
  std::vector<char> text(1 << 14);
  const int file = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
  if (file >= 0) {
    std::ignore = read(file, text.data(), text.size() - 1);
    close(file);
  }
  const auto field = [&](const char* name) {
    const char* found = std::strstr(text.data(), name);
    if (!found) throw std::runtime_error("cannot read the resident size from /proc/self/status");
    return Bytes{1024} * std::strtoll(found + std::strlen(name), nullptr, 10);
  };
  return {field("VmRSS:"), field("VmHWM:")};
}
#endif

Bytes bytes_without_pages(const void* address, Bytes nbytes) {
  static const Bytes page = sysconf(_SC_PAGESIZE);
  const auto skipped = static_cast<Bytes>(-reinterpret_cast<uintptr_t>(address) % page);
  std::vector<PageState> states((nbytes - skipped) / page);
  char* start = static_cast<char*>(const_cast<void*>(address)) + skipped;
  if (mincore(start, states.size() * page, states.data())) return 0;
  return page * std::ranges::count_if(states, [](PageState state) { return !(state & 1); });
}

}  // namespace

Resident::Resident(std::function<void()> trim, bool watchful, SizeAt size_at)
    : trim_(std::move(trim)),
      size_at_(std::move(size_at)),
      interval_(std::chrono::milliseconds(watchful ? 2 : 20)) {
  // A kernel's first call pages in its code, and BLAS keeps buffers of its own for each thread.
  margin = 24 * kHostMiB;
  stride = 16 * kHostMiB;
  poll();
}

Bytes Resident::shortfall(Bytes size, Bytes nbytes) {
  if (bound_ + nbytes > size || std::chrono::steady_clock::now() - read_at_ > interval_) poll();
  return bound_ + nbytes - size;
}

Bytes Resident::settle(Bytes /*size*/) {
  if (trim_) trim_();
  poll();
  return bound_;
}

void Resident::poll() {
  const Bytes promised = unpaged();
  const ResidentSize size = read_resident();
  // A mark that has moved shows a peak between two readings.
  const Bytes peak = size.mark > std::exchange(mark_, size.mark) ? size.mark : size.now;
  saw(std::max(peak, size.now));
  surprise = std::max(surprise, peak - bound_);
  level_ = size.now;
  bound_ = level_ + promised;
  read_at_ = std::chrono::steady_clock::now();
}

void Resident::allocated(const void* address, Bytes nbytes) {
  bound_ += nbytes;
  if (nbytes < kLargeAllocation || std::ranges::count(young_, address)) return;
  if (young_.size() == kMostYoung) young_.erase(young_.begin());
  young_.push_back(address);
}

// Memory that is allocated takes pages only as it is written.
Bytes Resident::unpaged() {
  Bytes total = 0;
  std::erase_if(young_, [&](const void* address) {
    const Bytes nbytes = size_at_(address);
    const Bytes missing = nbytes < kLargeAllocation ? 0 : bytes_without_pages(address, nbytes);
    total += missing;
    return !missing;
  });
  return total;
}

}  // namespace elbowroom
