// Writes the trace of a step while it runs.
#pragma once

#include <memory>
#include <vector>

#include "pool/pool.h"

namespace elbowroom {

// Nothing announces that the program has let go of a saved value, so the tracer asks: after every
// use, and then at growing intervals.
class Tracer {
 public:
  // `tensors` counts what the block has added. `first` is the number of the step's first value.
  Tracer(Pool& pool, Backend& backend, std::shared_ptr<Gauge> tensors, int64_t first);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  // The step uses a value. Returns its number in the trace. `counted`: against the budget.
  // `lasts`: the program keeps it through the step, as it does a weight.
  int use(Value& value, bool counted, bool lasts);
  // A write has taken the place of the value.
  void overwritten(const Value& value);
  // Returns the bytes that no traced value holds.
  Bytes before_operator();
  void add(Event event) { trace_->events.push_back(std::move(event)); }
  void begin_backward();
  void load(int handle);
  std::shared_ptr<Trace> finish();

 private:
  struct Watched {
    Ref<Value> value;
    int64_t used_at = 0, ask_at = 0;
    bool in_program = false;
  };

  Bytes look_for_releases(bool at_all);

  Pool& pool_;
  Backend& backend_;
  std::shared_ptr<Gauge> tensors_;
  int64_t first_, clock_ = 0;
  std::shared_ptr<Trace> trace_ = std::make_shared<Trace>();
  std::vector<Watched> watched_;  // by number
  std::vector<int> in_program_;
  std::vector<Bytes> rooms_;
  bool in_backward_ = false;
};

}  // namespace elbowroom
