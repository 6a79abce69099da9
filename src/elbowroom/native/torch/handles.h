// What autograd keeps in place of a saved tensor.
#pragma once

#include <array>
#include <memory>

#include "pool/pool.h"
#include "torch/storages.h"

namespace elbowroom {

class Engine;

// A handle holds the very tensor that plain autograd would, until its storage is to be evicted.
// From then on it has a layout and the version counter, and its value has the storage.
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  // Keeps a tensor as plain autograd does, with no value.
  void keep(const at::Tensor& saved, bool is_input);
  // Throws the error of autograd's version check, which it skips for a tensor from hooks.
  void check_version() const;
  // Its value must be held, if it has no tensor.
  at::Tensor read() const;

  std::shared_ptr<Engine> engine;
  Ref<TensorValue> value;
  at::Tensor tensor;
  bool original = false;  // plain autograd would hand back this very object, as it does an input
  uint32_t version = 0;
  c10::VariableVersion counter{c10::VariableVersion::DISABLED};
  int64_t position = 0, number = -1;
  Layout layout;

 private:
  friend class Handles;

  Handle* previous_ = nullptr;
  Handle* next_ = nullptr;
};

// The handles of one engine. Dropping a tensor can run any code, which may destroy other handles,
// so the pool hears of those only once it is at rest.
class Handles {
 public:
  explicit Handles(Pool& pool) : pool_(pool) {}

  // Whether anything may yet be unpacked.
  bool any() const { return count_ > 0; }
  void add() { ++count_; }
  void join(Handle& handle, TensorValue& value);
  void remove(Handle& handle);
  void settle() {
    while (!dropped_.empty()) drop_next();
  }

  // Handles follow a storage through writes.
  void move(TensorValue& from, TensorValue& to);
  // Has the handles let go of their tensors, unless something else holds the storage too.
  bool let_go(TensorValue& value);

  // A backward that builds a graph saves its inputs again, and what it is given are autograd's
  // copies. Plain PyTorch makes none, so this finds the original of such a copy.
  void note_unpacked(Handle& handle);
  at::Tensor original_of(const at::Tensor& copy) const;

 private:
  void leave(Handle& handle);
  void drop_next();

  Pool& pool_;
  int64_t count_ = 0;
  std::vector<Ref<TensorValue>> dropped_;
  std::array<Handle*, 8> unpacked_{};
  size_t unpacks_ = 0;
};

}  // namespace elbowroom
