#include "torch/session.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ThreadLocalPythonObjects.h>

#include "torch/deferred.h"
#include "torch/kernels.h"
#include "torch/managed_use.h"
#include "torch/recorder.h"

namespace elbowroom {
namespace {

// The allocator's hook reads these until the thread's very end, so they have no destructors.
thread_local Session* own_session = nullptr;
thread_local Session* open_session = nullptr;
// Between blocks, the key stays on for as long as operators may have to fetch managed tensors.
thread_local bool keeps_key = false;

bool wants_key() { return Manager::any() || Managed::any_away(); }

// Autograd carries thread-local Python objects to its own threads. Ours is None, and has the
// session in its deleter, which needs no GIL. Copying it costs each backward node some time, so one
// open session at a time goes without.
std::atomic<Session*> uncarried = nullptr;
const std::string& kCarried = *new std::string("elbowroom");
struct Carrier {
  std::shared_ptr<Session> session;
  void operator()(c10::SafePyObject* /*none*/) const {}
};

using Objects = at::impl::ThreadLocalPythonObjects;

Session* carried() {
  if (!Objects::contains(kCarried)) return nullptr;
  const Carrier* carrier = std::get_deleter<Carrier>(Objects::get(kCarried));
  return carrier ? carrier->session.get() : nullptr;
}

// Not every release can erase such an object.
void carry(std::shared_ptr<Session> session) {
  static auto* none = new c10::SafePyObject(Py_NewRef(Py_None), interpreter());
  Objects::set(kCarried, std::shared_ptr<c10::SafePyObject>(none, Carrier{std::move(session)}));
}

void on_operator(const Traits& traits, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kKey);
  Session* session = Session::current();
  if (keeps_key && !wants_key()) c10::impl::tls_set_dispatch_key_included(kKey, false);
  if (!session && !Managed::any()) return traits.op.redispatchBoxed(keys, &stack);
  node_at_last_operator() = at::sequence_number::peek();
  Call call(traits, keys, stack);
  const std::shared_ptr<Engine> engine = session ? session->engine_for(call.device) : nullptr;
  const auto run = [&] {
    if (!engine) return call.run();
    if (!engine->deferral.takes(call)) record_call(*engine, call);
  };
  Managed::any() ? ManagedUse::around(call, run) : run();
}

c10::DataPtr on_allocation(c10::DeviceType type, Bytes nbytes, Allocate allocate) {
  Session* session = Session::current();
  if (!session) return allocate();
  const c10::Device device =
      type == c10::kCPU ? c10::Device(type) : c10::impl::getDeviceGuardImpl(type)->getDevice();
  const std::shared_ptr<Engine> engine = session->engine_for(device);
  return engine ? engine->allocate(nbytes, allocate) : allocate();
}

}  // namespace

uint64_t& node_at_last_operator() {
  thread_local uint64_t number = -1;
  return number;
}

void Session::install(OperatorTable table) {
  define_kernels();
  intercept_aliasing();
  intercept_operators(std::move(table), &on_operator);
}

const std::shared_ptr<Session>& Session::own() {
  // One that is still open holds Python objects, which the interpreter may not be there to take.
  thread_local struct Owner {
    std::shared_ptr<Session> session = std::make_shared<Session>();
    Owner() { own_session = session.get(); }
    Owner(const Owner&) = delete;
    Owner& operator=(const Owner&) = delete;
    ~Owner() {
      own_session = open_session = nullptr;
      if (!session->entries_.empty()) new std::shared_ptr<Session>(session);  // NOLINT
    }
  } owner;
  return owner.session;
}

Session* Session::current() {
  if (open_session) return open_session;
  // Collectives' threads are given the key too, and run beside the step.
  if (keeps_key || !c10::impl::tls_is_dispatch_key_included(kKey) || backward_id() == -1) {
    return nullptr;
  }
  Session* session = carried();
  return session ? session : uncarried.load();
}

std::shared_ptr<Block> Session::make_block(c10::Device device, const Speeds& speeds, bool cards) {
  hook_allocator(c10::kCPU, &on_allocation);
  if (cards) hook_allocator(c10::kCUDA, &on_allocation);
  auto block = std::make_shared<Block>();
  block->engine = engines_[device].lock();
  if (!block->engine) engines_[device] = block->engine = std::make_shared<Engine>(device, speeds);
  block->first_serial = next_serial();
  block->tensors = block->engine->allocations->tensors();
  return block;
}

void Session::open(uintptr_t owner, const std::shared_ptr<Block>& block) {
  TORCH_CHECK(this == own_session && block->engine && !block->is_open && block->plans &&
                  !block->ceilings.empty() && !block->engine->is_busy(),
              "a budget cannot be entered here");
  intercept_new_operators();
  hook_autograd();
  entries_.push_back({owner, block});
  block->is_open = true;
  update();
  try {
    block->engine->open(block);
  } catch (...) {
    close(block, true);
    throw;
  }
}

void Session::close(const std::shared_ptr<Block>& block, bool failed) {
  if (!block->is_open) return;
  TORCH_CHECK(this == own_session, "a budget has to be left on the thread that entered it");
  TORCH_CHECK(!block->engine->is_busy(), "a budget cannot be left from inside its own callback");
  std::exception_ptr error;
  try {
    if (any_deferred()) block->engine->deferral.leave(failed);
  } catch (...) {
    error = std::current_exception();
    failed = true;
  }
  try {
    block->engine->close(*block, failed);
  } catch (...) {
    error = std::current_exception();
  }
  block->is_open = false;
  block->failed = failed;
  block->ran_backward = block->engine->journal.backward_ran;
  std::erase_if(entries_, [&](const Entry& entry) { return entry.block == block; });
  update();
  block->engine = nullptr;
  block->refuse = nullptr;
  block->move = nullptr;
  if (const auto on_close = std::exchange(block->on_close, nullptr)) on_close();
  if (error) std::rethrow_exception(error);
}

void Session::replace(const std::shared_ptr<Block>& block, const std::shared_ptr<Block>& other) {
  const auto is_it = [&](const Entry& entry) { return entry.block == block; };
  const auto found = std::ranges::find_if(entries_, is_it);
  TORCH_CHECK(found != entries_.end(), "that block is not open");
  const auto index = found - entries_.begin();
  open(found->owner, other);
  std::swap(entries_[index], entries_.back());
  block->on_close = nullptr;
  close(block, true);
}

void Session::abandon() {
  new (&mutex_) std::mutex;  // after a fork, its holder may not exist
  for (const auto& engine : engines()) engine->abandon();
  const std::vector<Entry> entries = std::exchange(entries_, {});
  update();
  for (const Entry& entry : entries) {
    Block& block = *entry.block;
    block.is_open = false;
    block.tier = nullptr;
    block.engine = nullptr;
    block.refuse = nullptr;
    block.move = nullptr;
    block.on_close = nullptr;
  }
}

void Session::update() {
  std::vector<std::shared_ptr<Engine>> active;
  for (const Entry& entry : entries_) {
    if (!std::ranges::count(active, entry.block->engine)) active.push_back(entry.block->engine);
  }
  {
    const std::lock_guard lock(mutex_);
    active_.swap(active);
  }
  const bool on = !entries_.empty();
  Session* expected = on ? nullptr : this;
  uncarried.compare_exchange_strong(expected, on ? this : nullptr);
  if (this != own_session) return;
  open_session = on ? this : nullptr;
  keeps_key = !on && wants_key();
  c10::impl::tls_set_dispatch_key_included(kKey, on || keeps_key);
  const bool carries = on && uncarried != this;
  if (carries != (carried() != nullptr)) carry(carries ? shared_from_this() : nullptr);
}

std::shared_ptr<Block> Session::latest_of(uintptr_t owner) const {
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    if (entry->owner == owner) return entry->block;
  }
  return nullptr;
}

std::vector<std::shared_ptr<Engine>> Session::engines() const {
  const std::lock_guard lock(mutex_);
  return active_;
}

std::shared_ptr<Engine> Session::engine_for(c10::Device device) {
  const bool is_own = this == open_session;
  {
    std::unique_lock lock(mutex_, std::defer_lock);
    if (!is_own) lock.lock();
    for (const auto& engine : active_) {
      if (engine->device.type() != device.type()) continue;
      if (device.is_cpu() || engine->device == device) return engine;
    }
  }
  if (!is_own || moving_ || device.is_cpu() || device.is_meta()) return nullptr;
  const Scoped moving(moving_, true);
  for (const Entry& entry : std::vector(entries_)) {
    if (const auto move = entry.block->move) move(device);
  }
  return engine_for(device);
}

}  // namespace elbowroom
