#include "torch/ambient.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>

#include <limits>
#include <span>

namespace elbowroom {
namespace {

using at::Context;
using Backend32 = at::Float32Backend;
using Op32 = at::Float32Op;

struct Setting {
  uint8_t (*get)(Context&);
  void (*set)(Context&, uint8_t);
};

template <auto kGet, auto kSet>
constexpr Setting plain_setting() {
  using Type = decltype((at::globalContext().*kGet)());
  return {[](Context& all) { return static_cast<uint8_t>((all.*kGet)()); },
          [](Context& all, uint8_t value) { (all.*kSet)(static_cast<Type>(value)); }};
}

template <Backend32 kBackend, Op32 kOp>
constexpr Setting precision() {
  return {[](Context& all) { return static_cast<uint8_t>(all.float32Precision(kBackend, kOp)); },
          [](Context& all, uint8_t value) {
            all.setFloat32Precision(kBackend, kOp, static_cast<at::Float32Precision>(value));
          }};
}

template <auto kGet, auto kSet>
constexpr Setting reduction() {
  using Option = at::CuBLASReductionOption;
  return {[](Context& all) { return static_cast<uint8_t>((all.*kGet)()); },
          [](Context& all, uint8_t value) {
            (all.*kSet)(Option{value} == Option::AllowReducedPrecisionWithSplitK,
                        Option{value} != Option::DisallowReducedPrecisionDisallowSplitK);
          }};
}

constexpr Setting kDeterminism{
    [](Context& all) {
      return static_cast<uint8_t>(all.deterministicAlgorithms() +
                                  2 * all.deterministicAlgorithmsWarnOnly());
    },
    [](Context& all, uint8_t value) { all.setDeterministicAlgorithms(value & 1, value & 2); }};

constexpr std::array kOnCpu{
    kDeterminism,
    plain_setting<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>(),
    plain_setting<&Context::deterministicMkldnn, &Context::setDeterministicMkldnn>(),
    plain_setting<&Context::userEnabledNNPACK, &Context::setUserEnabledNNPACK>(),
    plain_setting<&Context::allowFP16ReductionCPU, &Context::setAllowFP16ReductionCPU>(),
    precision<Backend32::MKLDNN, Op32::MATMUL>(),
    precision<Backend32::MKLDNN, Op32::CONV>(),
    precision<Backend32::MKLDNN, Op32::RNN>(),
};

constexpr std::array kOnCuda{
    kDeterminism,
    plain_setting<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>(),
    plain_setting<&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN>(),
    plain_setting<&Context::deterministicCuDNN, &Context::setDeterministicCuDNN>(),
    plain_setting<&Context::blasPreferredBackend, &Context::setBlasPreferredBackend>(),
    plain_setting<&Context::linalgPreferredBackend, &Context::setLinalgPreferredBackend>(),
    plain_setting<&Context::allowFP16AccumulationCuBLAS,
                  &Context::setAllowFP16AccumulationCuBLAS>(),
    reduction<&Context::allowFP16ReductionCuBLAS, &Context::setAllowFP16ReductionCuBLAS>(),
    reduction<&Context::allowBF16ReductionCuBLAS, &Context::setAllowBF16ReductionCuBLAS>(),
    precision<Backend32::CUDA, Op32::MATMUL>(),
    precision<Backend32::CUDA, Op32::CONV>(),
    precision<Backend32::CUDA, Op32::RNN>(),
};

std::span<const Setting> settings_of(c10::DeviceType device) {
  return device == c10::kCPU ? std::span<const Setting>(kOnCpu) : kOnCuda;
}

constexpr std::array kAutocastDevices{c10::kCPU, c10::kCUDA};
constexpr c10::DispatchKeySet kAutocastKeys{c10::DispatchKey::AutocastCPU,
                                            c10::DispatchKey::AutocastCUDA};

// PyTorch has no getter, but our own arithmetic obeys the same processor flag.
bool flushes_denormals() {
  const volatile float least = std::numeric_limits<float>::denorm_min();
  return least == 0;
}

}  // namespace

Ambient::Ambient(c10::DeviceType device, bool library)
    : autocast_(kAutocastKeys - c10::impl::tls_local_dispatch_key_set().excluded_),
      default_dtype_(c10::get_default_dtype_as_scalartype()),
      device_(device),
      library_(library),
      grad_mode_(c10::GradMode::is_enabled()),
      flushes_denormals_(flushes_denormals()),
      threads_(at::get_num_threads()) {
  static_assert(kOnCpu.size() <= kMostSettings && kOnCuda.size() <= kMostSettings);
  for (size_t index = 0; index < kAutocastDevices.size(); ++index) {
    autocast_dtypes_[index] = at::autocast::get_autocast_dtype(kAutocastDevices[index]);
  }
  if (!library) return;
  Context& all = at::globalContext();
  size_t index = 0;
  for (const Setting& setting : settings_of(device)) settings_[index++] = setting.get(all);
}

void Ambient::change_to(const Ambient& wanted) const {
  Context& all = at::globalContext();
  c10::GradMode::set_enabled(wanted.grad_mode_);
  if (default_dtype_ != wanted.default_dtype_) {
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(wanted.default_dtype_));
  }
  for (size_t index = 0; index < kAutocastDevices.size(); ++index) {
    if (autocast_dtypes_[index] == wanted.autocast_dtypes_[index]) continue;
    at::autocast::set_autocast_dtype(kAutocastDevices[index], wanted.autocast_dtypes_[index]);
  }
  if (device_ == c10::kCPU) {
    if (threads_ != wanted.threads_) at::set_num_threads(wanted.threads_);
    if (flushes_denormals_ != wanted.flushes_denormals_) {
      all.setFlushDenormal(wanted.flushes_denormals_);
    }
  }
  if (settings_ == wanted.settings_) return;
  const std::span<const Setting> settings = settings_of(device_);
  for (size_t index = 0; index < settings.size(); ++index) {
    const uint8_t value = wanted.settings_[index];
    if (settings_[index] != value) settings[index].set(all, value);
  }
}

Ambient::InForce::InForce(const Ambient& wanted)
    : before_(wanted.device_, wanted.library_),
      keys_(wanted.autocast_),
      cached_casts_(at::autocast::is_autocast_cache_enabled()) {
  before_.change_to(wanted);
  at::autocast::set_autocast_cache_enabled(false);
}

// The state is read again, since a kernel that fails may switch its library off.
Ambient::InForce::~InForce() {
  at::autocast::set_autocast_cache_enabled(cached_casts_);
  Ambient(before_.device_, before_.library_).change_to(before_);
}

}  // namespace elbowroom
