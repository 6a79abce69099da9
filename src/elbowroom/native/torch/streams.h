// The stream that a step computes on. What is made or used on any other is kept.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

#include "torch/internals.h"

namespace elbowroom {

class Streams {
 public:
  explicit Streams(c10::Device device) : device_(device) { adopt_current(); }

  bool on_side() const { return main_ && current() != *main_; }
  // Kernels are then only noted down, and to evict, replay or wait would spoil the graph.
  bool capturing() const { return !device_.is_cpu() && is_capturing(current()); }
  void adopt_current() {
    if (!device_.is_cpu()) main_ = current();
  }
  // The current stream is about to read what the main one made.
  void lend(const c10::DataPtr& data) const {
    if (!main_) return;
    c10::Event made(device_.type());
    made.record(*main_);
    made.block(current());
    c10::impl::VirtualGuardImpl(device_.type()).recordDataPtrOnStream(data, current());
  }

  class OnMain {
   public:
    explicit OnMain(const Streams& streams) : guard_(streams.main_) {}

   private:
    c10::OptionalStreamGuard guard_;
  };

 private:
  c10::Stream current() const {
    return c10::impl::getDeviceGuardImpl(device_.type())->getStream(device_);
  }

  c10::Device device_;
  std::optional<c10::Stream> main_;
};

}  // namespace elbowroom
