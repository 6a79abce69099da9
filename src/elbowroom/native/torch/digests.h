// A digest of a storage, to tell a read through a raw pointer from a write.
#pragma once

#include "torch/layouts.h"

namespace elbowroom {

class Digest {
 public:
  Digest() = default;
  // Reads every byte. `on_card`: by kernels, whose result stays there so that nothing waits.
  Digest(const c10::Storage& storage, bool on_card);

  explicit operator bool() const { return nbytes_ >= 0; }
  bool matches(const c10::Storage& storage) const;

 private:
  Bytes nbytes_ = -1;
  uint64_t hash_ = 0;
  at::Tensor sums_;
};

}  // namespace elbowroom
