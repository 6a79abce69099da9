#include "torch/randomness.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "torch/host.h"
#include "torch/locks.h"

namespace elbowroom {
namespace {

thread_local Draw* drawing = nullptr;

void copy_state(const at::Generator& from, const at::Generator& to) {
  auto& source = *from.get<at::CPUGeneratorImpl>();
  auto& target = *to.get<at::CPUGeneratorImpl>();
  target.set_engine(source.engine());
  target.set_next_float_normal_sample(source.next_float_normal_sample());
  target.set_next_double_normal_sample(source.next_double_normal_sample());
}

bool same_state(const at::Generator& one, const at::Generator& other) {
  const at::mt19937_data_pod a = one.get<at::CPUGeneratorImpl>()->engine().data();
  const at::mt19937_data_pod b = other.get<at::CPUGeneratorImpl>()->engine().data();
  return a.left_ == b.left_ && a.next_ == b.next_ && a.state_ == b.state_ &&
         one.get<at::CPUGeneratorImpl>()->next_float_normal_sample() ==
             other.get<at::CPUGeneratorImpl>()->next_float_normal_sample() &&
         one.get<at::CPUGeneratorImpl>()->next_double_normal_sample() ==
             other.get<at::CPUGeneratorImpl>()->next_double_normal_sample();
}

}  // namespace

Draw::Draw(const Call& call) {
  const int index = call.traits.generator;
  if (index >= 0 && call.value(index).isGenerator()) source_ = call.value(index).toGenerator();
  if (!source_.defined()) source_ = at::globalContext().defaultGenerator(call.device);
  lock_without_gil(source_.mutex());
  std::unique_lock lock(source_.mutex(), std::adopt_lock);
  before_ = source_.clone();
  if (!source_.device().is_cpu()) {
    lock.unlock();
    call.run();
    offset_after_ = source_.get_offset();
    return;
  }
  // The kernel draws from a copy, so that no other thread can come between `before_` and the draw.
  running_ = before_.clone();
  const Finally advance([&] { copy_state(std::exchange(running_, {}), source_); });
  const Scoped locked(drawing, this);
  call.value(index) = running_;
  call.run();
}

void Draw::repeat(const Traits& traits, torch::jit::Stack& stack) const {
  const at::Generator copy = before_.clone();
  if (traits.generator >= 0) {
    stack[traits.generator] = copy;
    traits.op.callBoxed(stack);
  } else {
    // Setting a seed or an offset would make cuDNN reseed its recurrent dropout. This does not.
    at::Generator shared = source_;
    const at::Generator now = shared.graphsafe_get_state();
    shared.graphsafe_set_state(copy);
    const Finally restore([&] { shared.graphsafe_set_state(now); });
    traits.op.callBoxed(stack);
  }
  if (!copy.device().is_cpu() && copy.get_offset() != offset_after_) {
    cannot_recompute(
        "a random tensor cannot be recomputed: another thread drew from the same generator "
        "meanwhile. Give that thread a generator of its own.");
  }
}

Draw::Pause::Pause() : paused_(std::exchange(drawing, nullptr)) {
  if (!paused_) return;
  copy_state(paused_->running_, paused_->source_);
  paused_->source_.mutex().unlock();
}

Draw::Pause::~Pause() {
  if (!paused_) return;
  Draw& draw = *paused_;
  lock_without_gil(draw.source_.mutex());
  drawing = &draw;
  if (same_state(draw.running_, draw.source_)) return;
  draw.whole_ = draw.whole_ && same_state(draw.running_, draw.before_);
  copy_state(draw.source_, draw.before_);
  copy_state(draw.source_, draw.running_);
}

}  // namespace elbowroom
