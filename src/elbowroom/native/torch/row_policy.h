// When an operator is put off: which rows are as long as a vocabulary, and whether room is short.
//
// No model is known by name. A vocabulary is any length from 512 up that `log_softmax` was given,
// or that a product made from rows under a quarter as long and that no layer has. A chain starts
// where there is no room, without evicting, for twice a result of 32 rows or more. The head's
// product is put off only if its result, its gradient and half as much again do not fit, so a
// larger budget stays exact.
#pragma once

#include <set>

#include "torch/row_ops.h"

namespace elbowroom {

class RowPolicy {
 public:
  explicit RowPolicy(Engine& engine) : engine_(engine) {}

  // Learns the length of a vocabulary from a head's product or a log-softmax.
  void note_width(const Call& call);
  // A quick test, which nearly every call fails.
  bool is_about_logits(const Call& call) const;
  // Whether it may continue a chain, or start one.
  bool is_wanted(const RowOp& op, const Call& call) const;
  // Whether a chain has to start here. It needs the result's dtype.
  bool lacks_room_for_loss(RowOp& op) const;
  // For a refusal, under the engine's lock: the bytes that `exact=False` would spare, of those in
  // memory and a request.
  Bytes avoidable(Bytes request) const;

 private:
  void note_layer(int64_t width);
  bool starts_chain(const RowOp& op, const Call& call) const;
  bool lacks_room(Bytes nbytes) const;
  bool may_reorder() const;

  Engine& engine_;
  // The lengths of rows that are taken for a vocabulary, and those of them that a product made.
  std::set<int64_t> widths_, product_widths_;
  std::set<int64_t> layer_widths_;  // what products read, or made without widening much
  int64_t latest_product_ = 0;      // the number of its elements
};

}  // namespace elbowroom
