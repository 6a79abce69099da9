#include "pool/heap.h"

namespace elbowroom {

std::vector<Value*> Heap::values() const {
  std::vector<Value*> found;
  found.reserve(entries_.size());
  for (const Entry& entry : entries_) found.push_back(entry.value);
  return found;
}

void Heap::push(Value& value, int64_t key) {
  remove(value, purpose_);
  entries_.push_back({key, serials_++, &value});
  settle(entries_.size() - 1, entries_.back());
}

Value& Heap::pop() {
  Value& value = front();
  erase(0);
  return value;
}

Value& Heap::pop_any() {
  Value& value = *entries_.back().value;
  erase(entries_.size() - 1);
  return value;
}

void Heap::clear() {
  while (!empty()) pop_any();
}

void Heap::erase(size_t index) {
  entries_[index].value->ranks[purpose_].heap = nullptr;
  const Entry last = entries_.back();
  entries_.pop_back();
  if (index < entries_.size()) settle(index, last);
}

void Heap::settle(size_t index, Entry entry) {
  while (index > 0 && entry < entries_[(index - 1) / 2]) {
    put(index, entries_[(index - 1) / 2]);
    index = (index - 1) / 2;
  }
  for (size_t child = 2 * index + 1; child < entries_.size(); child = 2 * index + 1) {
    if (child + 1 < entries_.size() && entries_[child + 1] < entries_[child]) ++child;
    if (!(entries_[child] < entry)) break;
    put(index, entries_[child]);
    index = child;
  }
  put(index, entry);
}

void Heap::put(size_t index, const Entry& entry) {
  entries_[index] = entry;
  entry.value->ranks[purpose_] = {this, index};
}

}  // namespace elbowroom
