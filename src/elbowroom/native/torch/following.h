// The marks of a running step, and its trace if one is wanted.
#pragma once

#include "pool/tracer.h"
#include "torch/blocks.h"

namespace elbowroom {

// What an operator has done. Its values are those that the storages have now.
struct Effects {
  struct Write {
    c10::Storage storage;
    Ref<TensorValue> before, after;
    Bytes fresh = -1;  // if its recipe makes a new storage instead: the bytes that this one had
  };

  c10::SmallVector<TensorValue*, 2> made;
  c10::SmallVector<Write, 1> written;
  const Recipe* recipe = nullptr;
  Bytes need = 0;
  double cost = 0;
};

// It belongs to the block that was opened last.
class Following {
 public:
  // `first` numbers its first value. `from_start`: nothing has been saved for this step yet.
  Following(Pool& pool, Backend& backend, Storages& storages, int64_t first, bool detail,
            bool from_start);
  Following(const Following&) = delete;
  Following& operator=(const Following&) = delete;
  ~Following() { pool_.follow(nullptr, 0); }

  bool in_backward() const { return in_backward_; }
  bool is_tracing() const { return tracer_ != nullptr; }
  size_t length() const { return follower_.length(); }

  void begin_operator(const Traits& traits);
  // Only in forward.
  void read(StorageRecord& record, const at::Tensor& tensor);
  void end_operator(const Effects& effects);
  // Compiled code, or a factory, is about to allocate.
  void allocation(Bytes nbytes);
  void saved(Handle& handle);
  void dropped(const Handle& handle);
  void begin_backward(bool keeps_graph);
  void loaded(const Handle& handle);
  // Its backward has ended. This may plan it.
  void finish();

 private:
  void number(Value& value);
  void mark(uint64_t hash, Bytes nbytes = 0);
  void take_up_plan();
  bool crowds_step() const;
  int traced(TensorValue& value);
  void trace_operator(const Effects& effects);
  void log_trace(const std::shared_ptr<Trace>& trace);

  Pool& pool_;
  Storages& storages_;
  std::shared_ptr<Block> block_;
  Follower follower_;
  std::unique_ptr<Tracer> tracer_;
  int64_t first_, values_ = 0, handles_ = 0;
  uint64_t hash_ = 0;
  Bytes other_ = 0;
  double waited_ = 0;
  bool detail_, from_start_, in_backward_ = false;
};

}  // namespace elbowroom
