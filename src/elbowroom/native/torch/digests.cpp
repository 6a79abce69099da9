#include "torch/digests.h"

#include <ATen/ops/cat.h>

#include <array>
#include <cmath>

#include "torch/internals.h"

namespace elbowroom {
namespace {

constexpr Bytes kWord = sizeof(uint64_t);

uint64_t hash_bytes(const char* data, Bytes nbytes) {
  using Words = std::array<uint64_t, 8>;  // independent lanes, for the processor to overlap
  constexpr Bytes kStride = sizeof(Words);
  Words lanes{1, 2, 3, 4, 5, 6, 7, 8}, words{};
  const auto absorb = [&] {
    for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] = mix(lanes[lane], words[lane]);
  };
  for (; nbytes >= kStride; data += kStride, nbytes -= kStride) {
    std::memcpy(words.data(), data, kStride);
    absorb();
  }
  words = {};
  if (nbytes) std::memcpy(words.data(), data, nbytes);
  absorb();
  uint64_t hash = 0;
  for (const uint64_t lane : lanes) hash = mix(hash, lane);
  return hash;
}

// The words as a near square, summed by row and by column, so that a change of order shows too.
// To sum 4,096 rows or more, CUDA's kernel takes a buffer of several MiB, which the margin lacks.
at::Tensor sum_bytes(const at::Tensor& bytes) {
  const BackendOnly guard;
  const int64_t words = bytes.numel() / kWord;
  constexpr int64_t kMostRows = 3500;
  const auto side = static_cast<int64_t>(std::sqrt(static_cast<double>(words)));
  const int64_t columns = std::max(side, words / kMostRows) | 1;
  const Bytes whole = words / columns * columns * kWord;
  if (!whole) return bytes.clone();
  const at::Tensor square = bytes.narrow(0, 0, whole).view(at::kLong).view({-1, columns});
  return at::cat({square.sum(0).view(at::kByte), square.sum(1).view(at::kByte),
                  bytes.narrow(0, whole, bytes.numel() - whole)});
}

}  // namespace

Digest::Digest(const c10::Storage& storage, bool on_card)
    : nbytes_(size_of(*storage.unsafeGetStorageImpl())) {
  if (on_card) {
    sums_ = sum_bytes(bytes_of(storage));
  } else {
    hash_ = hash_bytes(static_cast<char*>(address_of(*storage.unsafeGetStorageImpl())), nbytes_);
  }
}

bool Digest::matches(const c10::Storage& storage) const {
  if (nbytes_ != size_of(*storage.unsafeGetStorageImpl())) return false;
  const Digest now(storage, sums_.defined());
  const BackendOnly guard;
  return sums_.defined() ? sums_.equal(now.sums_) : hash_ == now.hash_;
}

}  // namespace elbowroom
