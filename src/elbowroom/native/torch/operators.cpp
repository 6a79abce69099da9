#include "torch/operators.h"

#include <atomic>
#include <mutex>

#include "torch/internals.h"

namespace elbowroom {
namespace {

using c10::DispatchKey;

// It lives as long as the dispatcher does.
struct Interception final : c10::OpRegistrationListener {
  // The dispatcher is locked during these two, so the work is left for later.
  void onOperatorRegistered(const c10::OperatorHandle& op) override { note(op); }
  void onOperatorDeregistered(const c10::OperatorHandle& op) override { note(op); }
  void note(const c10::OperatorHandle& op) {
    const std::lock_guard lock(changes_mutex);
    changed.insert(op.operator_name());
    has_changes = true;
  }

  OperatorTable table;
  Handler handler = nullptr;
  std::vector<c10::RegistrationHandleRAII> kept;

  std::mutex changes_mutex;
  std::unordered_set<c10::OperatorName> changed;
  std::atomic<bool> has_changes = false;

  std::mutex mutex;
  std::vector<c10::OperatorName> without_kernel;  // so far: each is looked at once more
  std::unordered_map<c10::OperatorName, const Traits*> traits;  // never freed: recipes use them
};

Interception* interception = nullptr;

// The name without the namespace, if that is "aten".
std::string short_name(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.starts_with("aten::") ? name.substr(6) : name;
}

std::string base_name(const c10::OperatorHandle& op) {
  std::string name = short_name(op);
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  return name;
}

// An entry of the table may be a whole namespace.
bool listed(const char* kind, const std::string& name) {
  const auto& names = interception->table.names.at(kind);
  const size_t colons = name.find("::");
  return names.contains(name) ||
         (colons != std::string::npos && names.contains(name.substr(0, colons + 2)));
}

bool is_view(const c10::OperatorHandle& op) {
  const std::string name = base_name(op);
  if (listed("views", name)) return true;
  if (name.find("::") != std::string::npos || listed("opaque", name)) return false;
  if (op.hasTag(at::Tag::inplace_view)) return !listed("resizing", name);
  const auto is_alias = [](const c10::Argument& result) { return result.alias_info() != nullptr; };
  return !op.schema().is_mutable() && std::ranges::any_of(op.schema().returns(), is_alias);
}

const Traits& traits_of(const c10::OperatorHandle& op) {
  const std::lock_guard lock(interception->mutex);
  const Traits*& found = interception->traits[op.operator_name()];
  if (!found) found = new Traits(op);
  return *found;
}

void intercept_changed();

void handle(const Traits& traits, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (interception->has_changes.load(std::memory_order_relaxed)) intercept_changed();
  interception->handler(traits, keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey),
                        *stack);
}

// For an operator that is not registered by name yet.
void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  intercept_changed();
  handle(traits_of(op), keys, stack);
}

class Kernel final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const Traits* traits = traits_.load(std::memory_order_acquire);
    if (!traits) {
      intercept_changed();
      traits = &traits_of(op);
      if (!traits->opaque) traits_ = traits;  // a custom operator's name may be defined anew
    }
    handle(*traits, keys, stack);
  }

 private:
  std::atomic<const Traits*> traits_ = nullptr;
};

void decompose(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

// The key is a back end's, so a composite kernel would fill it: that hides the operator from a
// fallback, and would even take the place of a device's own kernel. So each gets one by name.
void intercept(const c10::OperatorName& name) {
  auto& dispatcher = c10::Dispatcher::singleton();
  interception->traits.erase(name);
  const auto op = dispatcher.findSchema(name);
  if (!op || listed("decomposed", base_name(*op))) return;
  const auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
  const auto has_any = [&](std::initializer_list<DispatchKey> keys) {
    return std::ranges::any_of(keys, has);
  };
  const bool implicit = has(DispatchKey::CompositeImplicitAutograd);
  const bool has_own =
      has_any({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::Meta, DispatchKey::MPS,
               DispatchKey::XPU, DispatchKey::PrivateUse1, DispatchKey::QuantizedCPU,
               DispatchKey::QuantizedCUDA, DispatchKey::CompositeExplicitAutograd,
               DispatchKey::CompositeExplicitAutogradNonFunctional});
  if (!has_own && !implicit) interception->without_kernel.push_back(name);
  if (!has_own || has(kKey)) return;
  const auto add = [&](DispatchKey key, c10::KernelFunction kernel) {
    interception->kept.push_back(
        dispatcher.registerImpl(name, key, std::move(kernel), std::nullopt, nullptr, "elbowroom"));
  };
  // Ours would make the operator ambiguous for sparse and quantized tensors, which it was not.
  if (implicit && !op->hasKernelForAnyDispatchKey(c10::autogradother_backends) &&
      !has_any({DispatchKey::AutogradOther, DispatchKey::CompositeExplicitAutograd})) {
    add(DispatchKey::AutogradOther, c10::KernelFunction::makeFromBoxedFunction<&decompose>());
  }
  add(kKey, is_view(*op) ? c10::KernelFunction::makeFallthrough()
                         : c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>()));
}

void intercept_changed() {
  if (!interception->has_changes.exchange(false)) return;
  std::unordered_set<c10::OperatorName> names;
  {
    const std::lock_guard lock(interception->changes_mutex);
    names.swap(interception->changed);
  }
  const std::lock_guard lock(interception->mutex);
  for (const c10::OperatorName& name : names) intercept(name);
}

}  // namespace

Traits::Traits(const c10::OperatorHandle& handle) : op(handle), name(base_name(handle)) {
  const c10::FunctionSchema& schema = op.schema();
  const auto is = [&](const char* kind) { return listed(kind, name); };
  const auto index_of = [&](const char* key) {
    return schema.argumentIndexWithName(key).value_or(-1);
  };
  const bool sparse = name.find("sparse") != std::string::npos &&
                      name.find("_tensor") != std::string::npos;  // these wrap what they are given
  const bool compiled = name.starts_with("elbowroom::");
  opaque = (name.find("::") != std::string::npos && !compiled) || is("opaque") || sparse;
  asynchronous = is("asynchronous") || sparse;
  argument_count = schema.arguments().size();
  for (int index = 0; index < static_cast<int>(argument_count); ++index) {
    const c10::Argument& argument = schema.arguments()[index];
    c10::TypePtr type = argument.type();
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    const auto list = type->cast<c10::ListType>();
    if (list) type = list->getElementType();
    // `set_` may grow a storage, but not if it is given no sizes.
    if (type->kind() == c10::TypeKind::StorageType && argument_count > 2) storage = index;
    if (!type->isSubtypeOf(*c10::OptionalType::ofTensor())) continue;
    const bool statistic = is("running statistics") && argument.name().starts_with("running_");
    const bool declared = argument.alias_info() && argument.alias_info()->isWrite();
    const bool written = (declared && !statistic && name != "set") || is("writing all");
    tensors.push_back(
        {index, list != nullptr, type->kind() == c10::TypeKind::OptionalType, written, statistic});
    writes = writes || written || statistic;
    has_out = has_out || argument.is_out();
  }
  returns_new = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return !result.alias_info() && result.type()->str().find("Tensor") != std::string::npos;
  });
  generator = index_of("generator");
  dropout = index_of("dropout_p");
  training = index_of("training");
  if (opaque) return;

  if (is("drawing from a state")) {
    state = index_of("dropout_state");
    dropout = index_of("dropout");
  }
  transposed = index_of("transposed");
  backward = name.find("backward") != std::string::npos;
  resizes = is("resizing");
  random = generator >= 0 || state >= 0 || op.hasTag(at::Tag::nondeterministic_seeded);
  repeats_on_cpu = !is("not repeatable") && !op.hasTag(at::Tag::nondeterministic_bitwise);
  repeats_on_cuda = repeats_on_cpu && !backward && !is("not repeatable on cuda");
  const bool pointwise = op.hasTag(at::Tag::pointwise);
  reads_shape = is("reading only a shape");
  calls_library = !pointwise && !reads_shape && !is("calling no library");
  safe_on_flagged = pointwise || is("safe on flagged");
  fills = is("filling") && short_name(op).ends_with('_');
  makes_masks = is("making masks") && !has_out;
  scales = name == "mul" || name == "div";
  draws_masks = name == "bernoulli";
  gathers = is("gathering");
  if (is("matrix products")) {
    arithmetic = kMatmul;
    left = name.find("add") == std::string::npos ? 0 : 1;
  } else if (name == "convolution" || name == "convolution_backward") {
    arithmetic = kConvolution;
    weight = index_of("weight");
  } else if (name.starts_with("_scaled_dot_product")) {
    arithmetic = kAttention;
    query = index_of("query");
  } else if (is("recurrent")) {
    arithmetic = kRecurrent;
  }
  const auto& slow = interception->table.seconds_per_element;
  if (const auto found = slow.find(name); found != slow.end()) seconds_per_element = found->second;
  const std::string& overload = op.operator_name().overload_name;
  const auto& rules = interception->table.rows;
  const auto rule = rules.find(overload.empty() ? name : name + "." + overload);
  if (rule != rules.end()) rows = rule->second;
  blanks = compiled && fills;
  launches = compiled && !fills;
  if (compiled) name = "compiled code";
}

const Traits& plain_variant(const Traits& in_place) {
  const std::string name = "aten::" + in_place.name;
  return traits_of(c10::Dispatcher::singleton().findSchemaOrThrow(
      name.c_str(), in_place.op.operator_name().overload_name.c_str()));
}

void intercept_operators(OperatorTable table, Handler handler) {
  if (interception) return;
  auto& dispatcher = c10::Dispatcher::singleton();
  TORCH_CHECK(!dispatcher.hasBackendFallbackForDispatchKey(kKey), "the dispatch key ", kKey,
              " is taken");
  interception = new Interception;
  interception->table = std::move(table);
  interception->handler = handler;
  interception->kept.push_back(dispatcher.registerFallback(
      kKey, c10::KernelFunction::makeFromBoxedFunction<&fallback>(), "elbowroom"));
  // A new listener is told of every operator that exists.
  interception->kept.push_back(
      dispatcher.addRegistrationListener(std::unique_ptr<Interception>(interception)));
  intercept_changed();
}

void intercept_new_operators() {
  {
    const std::lock_guard lock(interception->mutex);
    for (const auto& name : std::vector(interception->without_kernel)) intercept(name);
    interception->without_kernel.clear();
  }
  intercept_changed();
}

}  // namespace elbowroom
