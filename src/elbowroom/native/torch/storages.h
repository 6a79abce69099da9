// The live storages of one device that the engine has met, and the value that each has now.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <memory>
#include <vector>

#include "pool/values.h"
#include "torch/allocators.h"
#include "torch/digests.h"

namespace elbowroom {

class Handle;
struct StorageRecord;

// What a mask holds besides zero.
struct Mask {
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  bool scaled = false;  // any positive number, and not just one
};

struct TensorValue final : Value {
  using Value::Value;
  bool is_present() const override;
  bool hold() override;
  void release() override;

  StorageRecord* home = nullptr;  // the storage that has these bytes, which may have died
  c10::Storage storage;           // while it is held
  c10::Storage packed_storage;
  Handle* first_handle = nullptr;
  bool is_copy = false;  // `storage` is private, and serves for as long as a recipe may want it
  Mask mask;
};

inline TensorValue& tensor_value(Value& value) { return static_cast<TensorValue&>(value); }

// Describes the first tensor that was seen on a storage.
struct Label {
  void assign(const char* made_by, const c10::TensorImpl& tensor);
  std::string text() const;

  const char* maker = nullptr;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  c10::SmallVector<int64_t, 5> sizes;
};

struct StorageRecord {
  StorageRecord(const c10::Storage& of, Reason reason, int64_t number);
  StorageRecord(const StorageRecord&) = delete;
  StorageRecord& operator=(const StorageRecord&) = delete;
  ~StorageRecord();

  // Empty once it has died.
  c10::Storage lock() const { return c10::Storage(weak.lock()); }
  // Only while something is known to hold it.
  c10::StorageImpl& impl() const { return *weak._unsafe_get_target(); }
  bool can_move() const { return serial && !stays && !parameter; }
  // Made on first use: most of what backward makes never needs one.
  TensorValue& value();
  // Sets the storage's flag, unless it is set already, and returns `flagged`.
  bool set_flag();
  // Whether the flag that we set is still there. Another engine may have cleared it and set its
  // own.
  bool has_own_flag() const;

  c10::weak_intrusive_ptr<c10::StorageImpl> weak;
  Ref<TensorValue> current;
  const void* address;
  Bytes nbytes;
  int64_t serial;  // of its allocation; 0 if none of the engine's blocks made it
  Reason why;      // its first value has no recipe

  bool flagged = false;     // we set its flag, so a write by anyone leaves a trace
  bool exposed = false;     // a pointer to it may be out there, so a flag would prove nothing
  bool doubted = false;     // it had no flag for a while, so a pointer may have been taken unseen
  bool relied_on = false;   // some recipe reads its value with no digest of its own
  bool sliced = false;      // some recipe reads only a small part of it
  bool unsearched = false;  // a custom function saves it, and may keep its address
  bool sealed = false;      // only the pool can reach it
  bool stays = false;       // another stream may be using it, or its memory is not PyTorch's
  bool parameter = false;   // the program keeps it as a leaf
  bool weight = false, saved = false;
  bool is_setter = false;            // it is in the table of who set each flag
  const void* written_by = nullptr;  // the running operator
  int place = 0;
  int64_t used_in = -1;      // the last step in which it was guarded or exposed
  int64_t found_in = -1;     // the last one that counted it among the weights
  int64_t expected_in = -1;  // and among those that are to get a gradient
  int64_t written_in = -1;   // the journal's round in which an operator last wrote to it
  Digest digest;
  Label label;
};

// A record holds its storage weakly, which also keeps the address of the `StorageImpl` from being
// used again. The records of dead storages are swept now and then, the young ones more often.
class Storages {
 public:
  explicit Storages(Allocations& allocations);
  Storages(const Storages&) = delete;
  Storages& operator=(const Storages&) = delete;
  ~Storages();

  StorageRecord* find(const c10::StorageImpl* storage) const {
    const auto found = by_impl_.find(storage);
    return found == by_impl_.end() ? nullptr : found->second;
  }
  // For a storage that has just been allocated.
  StorageRecord& add(const c10::Storage& storage, Reason why);
  // For one that may be of any age. `why` is for one that a block has allocated.
  StorageRecord& meet(const c10::TensorImpl& tensor, Reason why, const char* maker = nullptr);
  // A reallocation frees the old bytes and makes new ones.
  void notice_resize(StorageRecord& record) const;

  // These free records, so call them only where none is in use.
  void tidy() {
    if (young_.size() >= kMostYoung) sweep_young();
  }
  void sweep();

  // `visit` must add no record.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const auto* records : {&old_, &young_}) {
      for (const auto& record : *records) {
        if (!record->weak.expired()) visit(*record);
      }
    }
  }
  std::vector<StorageRecord*> live() const;

  // For each running kernel, the flagged storages that it only reads. It may have cleared their
  // flags, and an eviction inside it must not take that for a write.
  using Lent = c10::SmallVector<c10::Storage, 4>;
  std::vector<const Lent*> lent;
  bool is_lent(const c10::StorageImpl& storage) const;

 private:
  static constexpr size_t kMostYoung = 64;

  StorageRecord& insert(const c10::Storage& storage, Reason why, int64_t serial);
  int64_t serial_of(c10::StorageImpl& storage) const;
  void sweep_young();
  void sweep(std::vector<std::unique_ptr<StorageRecord>>& records);

  Allocations& allocations_;
  ska::flat_hash_map<const c10::StorageImpl*, StorageRecord*> by_impl_;
  std::vector<std::unique_ptr<StorageRecord>> young_, old_;
  size_t sweep_old_at_ = 4 * kMostYoung;
};

// Whether the program keeps the tensor, or its base, as a leaf: a weight, frozen or not.
bool is_parameter(const at::Tensor& tensor);
inline const at::TensorBase& base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base() : tensor;
}

}  // namespace elbowroom
