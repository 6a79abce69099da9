#include "torch/calls.h"

#include "torch/kernels.h"

namespace elbowroom {
namespace {

// How much longer a FLOP takes in a convolution, attention or a recurrence than in a matrix
// product.
constexpr double kShortOfPeak = 1.5;

double elements(const at::Tensor* tensor) {
  return tensor ? static_cast<double>(tensor->numel()) : 0;
}

// From the end, if `dim` is negative. The kernel has not checked its arguments yet.
double length(const at::Tensor* tensor, int64_t dim) {
  if (!tensor || dim >= tensor->dim() || dim < -tensor->dim()) return 1;
  return static_cast<double>(std::max<int64_t>(tensor->size(dim), 1));
}

}  // namespace

Bytes extent(const c10::TensorImpl& tensor) {
  auto nbytes = static_cast<Bytes>(tensor.dtype().itemsize());
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) nbytes *= strides[dim] ? sizes[dim] : 1;
  return nbytes;
}

Call::Call(const Traits& of, c10::DispatchKeySet below, torch::jit::Stack& on)
    : traits(of), keys(below), stack(on), first(on.size() - of.argument_count) {
  const bool trains = traits.training < 0 || is_set(traits.training);
  for (const Traits::TensorArgument& kind : traits.tensors) {
    const c10::IValue& given = value(kind.index);
    int item = 0;
    for (const c10::IValue& one : given.isList() ? given.toListRef() : c10::ArrayRef(given)) {
      if (one.isTensor() && one.toTensor().defined()) {
        const at::Tensor& found = one.toTensor();
        tensors.push_back({&found, &kind, item, kind.written || (kind.statistic && trains)});
        dense = dense && is_dense(*found.unsafeGetTensorImpl());
        if (device.is_cpu() && !found.is_cpu()) device = found.device();
      }
      ++item;
    }
  }
}

const at::Tensor* Call::tensor(int index) const {
  const bool given = index >= 0 && value(index).isTensor() && value(index).toTensor().defined();
  return given ? &value(index).toTensor() : nullptr;
}

bool Call::draws() const {
  if (!traits.random) return false;
  return traits.dropout < 0 || !value(traits.dropout).isDouble() ||
         value(traits.dropout).toDouble() != 0;
}

Cost::Cost(const Call& call)
    : traits_(call.traits),
      seconds_per_element_(traits_.seconds_per_element),
      draws_(call.draws()) {
  if (!call.dense || traits_.reads_shape || traits_.blanks) return;
  if (traits_.launches) seconds_per_element_ = launch_of(call.value(0)).seconds_per_element;
  for (const Argument& argument : call.tensors) {
    read_ += extent(argument.impl());
    most_elements_ = std::max(most_elements_, argument.impl().numel());
    if (argument.written) add_result(argument.impl());
  }
  if (traits_.arithmetic == Traits::kMatmul) {
    flops_per_result_ = 2 * length(call.tensor(traits_.left), -1);
  } else if (traits_.arithmetic == Traits::kConvolution) {
    const at::Tensor* weight = call.tensor(traits_.weight);
    const double each = kShortOfPeak * 2 * elements(weight) / length(weight, 0);
    if (call.is_set(traits_.transposed)) {
      flops_ = each * (1 + traits_.backward) * elements(call.tensor(traits_.weight - 1));
    } else if (traits_.backward) {
      flops_ = each * 2 * elements(call.tensor(0));
    } else {
      flops_per_result_ = each;
    }
  } else if (traits_.arithmetic == Traits::kAttention && traits_.query >= 0) {
    flops_ = kShortOfPeak * (traits_.backward ? 10 : 4) * elements(call.tensor(traits_.query)) *
             length(call.tensor(traits_.query + 1), -2);
  } else if (traits_.arithmetic == Traits::kRecurrent) {
    const at::Tensor* input = call.tensor(0);
    double weights = 0;  // its other arguments have one dimension or three
    for (const Argument& argument : call.tensors) {
      if (argument.kind->index && argument.impl().dim() == 2) weights += elements(argument.tensor);
    }
    flops_ =
        kShortOfPeak * (traits_.backward ? 4 : 2) * weights * elements(input) / length(input, -1);
  }
}

void Cost::add_result(int64_t numel, c10::ScalarType dtype) {
  const auto itemsize = static_cast<Bytes>(c10::elementSize(dtype));
  written_ += numel * itemsize;
  most_elements_ = std::max(most_elements_, numel);
  if (first_elements_ >= 0) return;
  first_elements_ = numel;
  narrow_ = itemsize <= 2;
}

double Cost::seconds(const Speeds& speeds, bool on_cpu) const {
  if (traits_.reads_shape) return speeds.launch;
  const auto results = static_cast<double>(std::max<int64_t>(first_elements_, 0));
  const double flops = flops_ + flops_per_result_ * results;
  double seconds = speeds.moving((traits_.gathers ? written_ : read_) + written_);
  if (flops > 0) seconds += flops / (narrow_ ? speeds.half_flops : speeds.flops);
  if (draws_) seconds += results / speeds.draws_per_second;
  if (on_cpu) seconds += static_cast<double>(most_elements_) * seconds_per_element_;
  return seconds;
}

}  // namespace elbowroom
