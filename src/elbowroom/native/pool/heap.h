// A queue of values by a key, least first. Each value knows its place, so it can leave at any time.
#pragma once

#include <vector>

#include "pool/values.h"

namespace elbowroom {

class Heap {
 public:
  explicit Heap(Purpose purpose) : purpose_(purpose) {}
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap() { clear(); }

  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }
  Value& front() const { return *entries_.front().value; }
  int64_t front_key() const { return entries_.front().key; }
  bool has(const Value& value) const { return value.ranks[purpose_].heap == this; }
  std::vector<Value*> values() const;

  // The value leaves any other heap of the same purpose. Of equal keys, the earliest comes first.
  void push(Value& value, int64_t key);
  Value& pop();
  // Quicker than `pop`, where the order does not matter.
  Value& pop_any();
  void clear();

  static void remove(Value& value, Purpose purpose) {
    if (const Value::Rank rank = value.ranks[purpose]; rank.heap) rank.heap->erase(rank.index);
  }

 private:
  struct Entry {
    int64_t key;
    int64_t serial;
    Value* value;
    bool operator<(const Entry& other) const {
      return key != other.key ? key < other.key : serial < other.serial;
    }
  };

  void erase(size_t index);
  void settle(size_t index, Entry entry);
  void put(size_t index, const Entry& entry);

  Purpose purpose_;
  int64_t serials_ = 0;
  std::vector<Entry> entries_;
};

}  // namespace elbowroom
