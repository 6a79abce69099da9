#include "pool/tracer.h"

#include <algorithm>

namespace elbowroom {

Tracer::Tracer(Pool& pool, Backend& backend, std::shared_ptr<Gauge> tensors, int64_t first)
    : pool_(pool), backend_(backend), tensors_(std::move(tensors)), first_(first) {
  trace_->min_size = pool.accounts.min_size;
  pool.accounts.trace_rooms(&rooms_);
}

Tracer::~Tracer() {
  pool_.accounts.trace_rooms(nullptr);
  for (const Watched& one : watched_) {
    if (one.value) pool_.trace(*one.value, false);
  }
}

int Tracer::use(Value& value, bool counted, bool lasts) {
  const auto number = static_cast<int>(value.number - first_);
  if (number >= std::ssize(watched_)) {
    watched_.resize(number + 1);
    trace_->values.resize(number + 1);
  }
  Watched& one = watched_[number];
  if (!one.value) {
    one.value = Ref<Value>(&value);
    trace_->values[number] = {counted ? value.nbytes : 0, counted && value.movable, value.packing};
    pool_.trace(value, counted);
  }
  one.used_at = clock_;
  one.ask_at = clock_ + 1;
  if ((counted || !lasts) && !std::exchange(one.in_program, true)) in_program_.push_back(number);
  return number;
}

void Tracer::overwritten(const Value& value) {
  const int64_t number = value.number - first_;
  if (number >= 0 && number < std::ssize(watched_)) watched_[number].in_program = false;
}

Bytes Tracer::before_operator() {
  ++clock_;
  return look_for_releases(false);
}

void Tracer::begin_backward() {
  look_for_releases(true);
  in_backward_ = true;
  trace_->turn = trace_->events.size();
}

void Tracer::load(int handle) {
  Event event;
  event.kind = Event::kLoad;
  event.handle = handle;
  event.other = look_for_releases(false);
  add(std::move(event));
}

Bytes Tracer::look_for_releases(bool at_all) {
  Bytes unheld = 0;
  std::erase_if(in_program_, [&](int number) {
    Watched& one = watched_[number];
    Value& value = *one.value;
    if (!one.in_program) return true;
    if (!value.held) {
      if (value.is_present()) {
        unheld += trace_->values[number].nbytes;
        return false;
      }
    } else if (in_backward_ || (!at_all && clock_ < one.ask_at)) {
      return false;
    } else if (!backend_.isolate(value)) {
      one.ask_at = clock_ + 1 + (clock_ - one.used_at) / 4;
      return false;
    }
    one.in_program = false;
    Event event;
    event.kind = Event::kRelease;
    event.value = number;
    add(std::move(event));
    return true;
  });
  return tensors_->level() - pool_.totals.traced - unheld;
}

std::shared_ptr<Trace> Tracer::finish() {
  if (!rooms_.empty()) {
    const auto middle = rooms_.begin() + (std::ssize(rooms_) - 1) / 2;
    std::nth_element(rooms_.begin(), middle, rooms_.end());
    trace_->room = *middle;
  }
  return trace_;
}

}  // namespace elbowroom
