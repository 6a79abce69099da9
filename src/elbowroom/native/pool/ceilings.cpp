#include "pool/ceilings.h"

namespace elbowroom {
namespace {

constexpr std::chrono::milliseconds kCapacityLasts{100};
// Half of the recomputation at which a budget gives up.
constexpr double kAffordableRatio = 10, kAffordableSeconds = 5;

}  // namespace

Ceiling::Ceiling(std::shared_ptr<Gauge> measure, Bytes most)
    : gauge(std::move(measure)), size(most), room_(most) {}

std::optional<Breach> Ceiling::admit(Request request, const Evict& evict) {
  if (gauge->shortfall(size, wanted(request)) > 0) {
    const Bytes level = squeeze(size, request, evict);
    if (level + request.nbytes > size) return Breach{Breach::kNoRoom, level, request.nbytes};
  }
  if (on_admit) on_admit(request.nbytes);
  return {};
}

bool Ceiling::spares(Bytes nbytes) {
  const Bytes all = with_stride({nbytes, 0});
  if (tensors->level() + all > room_) return false;  // settling is slow, and would not help
  if (gauge->shortfall(size, all) <= 0) return true;
  room_ = std::max<Bytes>(size - gauge->settle(size) + tensors->level(), 0);
  return gauge->shortfall(size, all) <= 0;
}

std::optional<Breach> Ceiling::overshoot() {
  if (over_) gauge->settle(size);
  const Bytes high = std::exchange(gauge->high, 0);
  peak = std::max(peak, high);
  if (!promises_ || (high <= size && !over_)) return {};
  // The high-water mark can still show an excess that has been reported, and has gone since.
  const bool reported = std::exchange(over_, gauge->level() > size);
  if (high <= size || (reported && !over_)) return {};
  return Breach{Breach::kOvershoot, high};
}

Bytes Ceiling::wanted(Request request) const {
  const Bytes margin = std::min(gauge->margin + gauge->surprise, (room_ + managed_bytes) / 3);
  return request.nbytes + request.spare + spare + std::max(margin, slack_);
}

// Weights that stream through would call for room again at once.
Bytes Ceiling::with_stride(Request request) const {
  const Bytes stride = gauge->stride * (managed_bytes ? 4 : 1);
  return wanted(request) + std::min(stride, (room_ + managed_bytes) / 16);
}

Bytes Ceiling::squeeze(Bytes under, Request request, const Evict& evict) {
  while (true) {
    const Bytes level = gauge->settle(under);
    room_ = std::max<Bytes>(under - level + tensors->level(), 0);
    const Bytes missing = gauge->shortfall(under, with_stride(request));
    if (missing <= 0) return level;
    if (rooms) {
      rooms->push_back(tensors->level() + request.nbytes + request.spare - missing + slack_);
    }
    if (!evicts || !evict(missing)) return level;
    if (!gauge->margin) slack_ = room_ / kSlackShare;
  }
}

Capacity::Capacity(std::shared_ptr<Gauge> measure, std::function<Bytes()> read)
    : Ceiling(std::move(measure), read()),
      read_(std::move(read)),
      read_at_(std::chrono::steady_clock::now()) {
  promises_ = false;
}

Bytes Capacity::squeeze(Bytes /*under*/, Request request, const Evict& evict) {
  refresh();
  return Ceiling::squeeze(size, request, evict);
}

void Capacity::refresh() {
  if (std::chrono::steady_clock::now() - read_at_ < kCapacityLasts) return;
  size = read_();
  read_at_ = std::chrono::steady_clock::now();
}

Threshold::Threshold(std::shared_ptr<Gauge> measure, Bytes most, std::function<void()> warn)
    : Ceiling(std::move(measure), most), warn_(std::move(warn)) {
  promises_ = false;
}

std::optional<Breach> Threshold::admit(Request request, const Evict& evict) {
  const Bytes under = size + grace_;
  if (size && gauge->shortfall(under, wanted(request)) > 0) {
    const Bytes over = squeeze(under, request, evict) + request.nbytes - under;
    if (over > 0) give_way(over + wanted(request), request.nbytes);
  }
  return {};
}

void Threshold::new_step() {
  Ceiling::new_step();
  grace_ = stride_ = 0;
}

void Threshold::thrashing(Bytes need) {
  if (size) give_way(0, need);
}

void Threshold::move(Bytes most) {
  if (most == size) return;
  size = most;
  warned_ = false;
  new_step();
}

void Threshold::give_way(Bytes nbytes, Bytes need) {
  constexpr Bytes kMost = kUnlimited / 16;
  stride_ = std::min(std::max(2 * stride_, 4 * need), kMost);
  grace_ = std::min(grace_ + nbytes + stride_, kMost);
  if (!std::exchange(warned_, true)) warn_();
}

Ratchet::Ratchet(std::shared_ptr<Gauge> measure, std::vector<std::shared_ptr<Ceiling>> others)
    : Ceiling(std::move(measure), 0), highs(others.size()), others_(std::move(others)) {}

std::optional<Breach> Ratchet::admit(Request request, const Evict& evict) {
  levels.resize(work->operators, size);
  const double affordable = std::max(kAffordableRatio * work->cost, kAffordableSeconds);
  if (work->recompute_cost > affordable + allowance_) {
    allowance_ += work->cost / 2;
    size += size / 4;
  }
  if (const auto breach = Ceiling::admit(request, evict)) {
    size = breach->level + request.nbytes;
    for (size_t index = 0; index < others_.size(); ++index) {
      const Ceiling& other = *others_[index];
      highs[index] = std::max(highs[index], other.gauge->settle(other.size) + request.nbytes);
    }
  }
  return {};
}

}  // namespace elbowroom
