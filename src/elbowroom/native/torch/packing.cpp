#include "torch/packing.h"

#include <ATen/ops/bitwise_right_shift.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

namespace elbowroom {
namespace {

constexpr Bytes kSmallestMask = 32 << 10;
constexpr int64_t kPlanes = 8, kWordBytes = 8;
constexpr int64_t kLowBits = 0x0101010101010101;
constexpr Bytes kScalarBytes = 2048;  // for the kernels' own small tensors, on any allocator
constexpr double kLaunches = 5 * kPlanes;

struct MaskShape {
  explicit MaskShape(const TensorValue& value) {
    const auto itemsize = static_cast<Bytes>(c10::elementSize(value.mask.dtype));
    integers = itemsize == 1   ? at::kByte
               : itemsize == 2 ? at::kShort
               : itemsize == 4 ? at::kInt
                               : at::kLong;
    elements = value.nbytes / itemsize;
    words = elements / (kPlanes * kWordBytes);
    plane = words * kWordBytes;
    tail = elements - kPlanes * plane;
  }

  c10::ScalarType integers;
  int64_t elements, words, plane, tail;
};

}  // namespace

bool scales_a_mask(const Call& call) {
  if (!call.traits.scales || call.traits.argument_count != 2 || call.tensors.empty()) return false;
  const StorageRecord* record = call.tensors.front().record;
  if (!record || !record->current || !record->current->packing.nbytes) return false;
  const Mask& mask = record->current->mask;
  const at::Tensor* source = call.tensor(0);
  if (mask.scaled || !source || mask.dtype != source->scalar_type() || source->is_neg() ||
      !source->is_floating_point()) {
    return false;
  }
  const at::Tensor* number = call.tensor(1);
  if (number ? !number->unsafeGetTensorImpl()->is_wrapped_number() : !call.value(1).isScalar()) {
    return false;
  }
  const BackendOnly guard;
  const c10::Scalar factor = number ? number->item() : call.value(1).toScalar();
  return !factor.isComplex() && 1e-4 < factor.toDouble() && factor.toDouble() < 1e4;
}

Packing packing_of(const Traits& traits, bool scaled, const c10::TensorImpl& result,
                   const Speeds& speeds) {
  const bool is_mask = traits.scales
                           ? scaled
                           : traits.draws_masks || result.dtype() == caffe2::TypeMeta::Make<bool>();
  const Bytes nbytes = size_of(*storage_of(result));
  if (!is_mask || nbytes < kSmallestMask || !fills_storage(result)) return {};
  const int64_t words = result.numel() / (kPlanes * kWordBytes);
  const int64_t tail = result.numel() % (kPlanes * kWordBytes);
  return {kWordBytes * (words + 1 + tail), kWordBytes * words + kScalarBytes,
          speeds.moving(2 * nbytes) + kLaunches * speeds.launch};
}

c10::Storage pack_mask(const TensorValue& value) {
  const BackendOnly guard;
  const MaskShape shape(value);
  const at::Tensor elements = bytes_of(value.storage).view(shape.integers);
  const at::Tensor packed =
      at::zeros({shape.words + 1 + shape.tail}, elements.options().dtype(at::kLong));
  const at::Tensor ones = at::empty({shape.plane}, elements.options().dtype(at::kBool));
  const at::Tensor bits = packed.narrow(0, 0, shape.words), spread = ones.view(at::kLong);
  for (int64_t bit = 0; bit < kPlanes; ++bit) {
    ones.copy_(elements.narrow(0, bit * shape.plane, shape.plane));
    bits.add_(spread, int64_t{1} << bit);
  }
  // The bits of a positive number are a positive integer.
  packed.select(0, shape.words).copy_(elements.amax());
  packed.narrow(0, shape.words + 1, shape.tail)
      .copy_(elements.narrow(0, kPlanes * shape.plane, shape.tail));
  return packed.storage();
}

c10::Storage unpack_mask(const TensorValue& value) {
  const BackendOnly guard;
  const MaskShape shape(value);
  const at::Tensor packed = bytes_of(value.packed_storage).view(at::kLong);
  const at::Tensor elements = at::empty({shape.elements}, packed.options().dtype(shape.integers));
  const at::Tensor other = packed.select(0, shape.words).to(shape.integers);
  const at::Tensor bits = packed.narrow(0, 0, shape.words);
  at::Tensor spread = at::empty({shape.words}, packed.options());
  const at::Tensor ones = spread.view(at::kByte);
  for (int64_t bit = 0; bit < kPlanes; ++bit) {
    at::bitwise_right_shift_out(spread, bits, bit).bitwise_and_(kLowBits);
    elements.narrow(0, bit * shape.plane, shape.plane).copy_(ones).mul_(other);
  }
  elements.narrow(0, kPlanes * shape.plane, shape.tail)
      .copy_(packed.narrow(0, shape.words + 1, shape.tail));
  return elements.storage();
}

}  // namespace elbowroom
