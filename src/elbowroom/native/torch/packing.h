// Masks, at one bit an element.
//
// A mask holds nothing but zero and one other number. That is known from how it was made, and never
// guessed from its data. It is cut into eight planes, and plane `k` becomes bit `k` of the packed
// bytes. After those come the other number, and the few elements that fill no plane.
#pragma once

#include "torch/calls.h"
#include "torch/storages.h"

namespace elbowroom {

// Before a call that may make masks: whether it multiplies or divides one by a modest positive
// number, as dropout does.
bool scales_a_mask(const Call& call);
// After it. No bytes, if the result is not one to pack.
Packing packing_of(const Traits& traits, bool scaled, const c10::TensorImpl& result,
                   const Speeds& speeds);

c10::Storage pack_mask(const TensorValue& value);
c10::Storage unpack_mask(const TensorValue& value);

}  // namespace elbowroom
