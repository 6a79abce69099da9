// The state outside its arguments that decides what a kernel computes.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/core/ScalarType.h>

#include <array>

#include "torch/layouts.h"

namespace elbowroom {

class Ambient {
 public:
  Ambient() = default;
  // Reads the state now. A kernel that calls no library obeys fewer settings.
  Ambient(c10::DeviceType device, bool library);

  bool uses_threads() const { return device_ == c10::kCPU && threads_ > 1; }

  // Puts a state in force until the end of a scope, with operators going straight to kernels.
  class InForce;

 private:
  void change_to(const Ambient& wanted) const;

  static constexpr size_t kMostSettings = 16;

  // Autocast passes over some operators, and so acts on the calls inside their kernels.
  c10::DispatchKeySet autocast_;
  std::array<c10::ScalarType, 2> autocast_dtypes_{};
  c10::ScalarType default_dtype_{};
  c10::DeviceType device_{};
  bool library_ = false, grad_mode_ = false, flushes_denormals_ = false;
  int threads_ = 0;
  std::array<uint8_t, kMostSettings> settings_{};
};

class Ambient::InForce {
 public:
  explicit InForce(const Ambient& wanted);
  InForce(const InForce&) = delete;
  InForce& operator=(const InForce&) = delete;
  ~InForce();

 private:
  Ambient before_;
  BackendOnly keys_;
  bool cached_casts_;
};

}  // namespace elbowroom
