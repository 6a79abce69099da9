// Which value to evict next.
//
// The victim has the least `cost / (bytes x distance)`, after Kirisame et al., "Dynamic Tensor
// Rematerialization" (ICLR 2021). Cost includes the evicted neighbours on both sides, so that runs
// of evicted values stay short. Where the paper has staleness, distance is how far backward still
// has to travel to reach the value, since it visits the program in reverse.
//
// Candidates sit on shelves of about equal cost per byte, each ordered by last use. Only the front
// of each shelf can win, so a choice looks at a few dozen entries however many tensors there are.
// An entry is priced again when it comes up, and moved if its neighbours have changed.
#pragma once

#include <functional>
#include <limits>
#include <map>

#include "pool/heap.h"

namespace elbowroom {

inline constexpr double kNever = std::numeric_limits<double>::infinity();

// The seconds that evicting a value costs, or `kNever`.
using Price = std::function<double(Value&)>;

bool packs_cheaper(Value& value);
// The cost of the whole run of absent values that this one would be part of.
double rebuilding_cost(Value& value);

// The held values that might go. None is priced until a victim is wanted.
class Victims {
 public:
  Victims(Purpose purpose, Price price);

  // Adds a value, or says that its cost may have fallen.
  void offer(Value& value) { unpriced_.push(value, 0); }
  // A victim could not go yet. It comes up again later, or after `reconsider`.
  void put_off(Value& value) { put_off_.push(value, 0); }
  // Brings back the values that were put off. False if there are none.
  bool reconsider();
  // Removes and returns the best victim when the program is at `position`, or null.
  Value* take(int64_t position);

 private:
  struct Shelf {
    Shelf(Purpose purpose, double seconds) : price(seconds), values(purpose) {}
    double price;
    Heap values;
  };

  Shelf* shelf_for(Value& value);

  Purpose purpose_;
  Price price_;
  Heap unpriced_, put_off_;
  std::map<int64_t, Shelf> shelves_;
  int64_t patience_;
};

}  // namespace elbowroom
