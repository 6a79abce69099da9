#include "torch/managed.h"

#include <sys/mman.h>

#include "torch/hooks.h"
#include "torch/mappings.h"

namespace elbowroom {
namespace {

// Tensors die on any thread, also on a tier's, so this lock is never held for long.
struct Members {
  SpinLock lock;
  ska::flat_hash_map<const c10::StorageImpl*, std::weak_ptr<Managed>> by_storage;
  ska::flat_hash_map<const c10::TensorImpl*, std::pair<std::shared_ptr<Managed>, bool>> by_tensor;
};

Members& members = *new Members;
std::atomic<int64_t> managed_count = 0, away_bytes = 0, managers = 0;
int forks = 0;

void release_owner(void* context) {
  const std::unique_ptr<std::shared_ptr<Managed>> owner(
      static_cast<std::shared_ptr<Managed>*>(context));
}

}  // namespace

Manager::Manager(StoreFor store_for, Bytes least)
    : min_size(least), store_for_(std::move(store_for)), born_(forks) {
  static const int registered =
      pthread_atfork([] { members.lock.lock(); }, [] { members.lock.unlock(); },
                     [] {
                       members.lock.unlock();
                       ++forks;
                     });
  std::ignore = registered;
  ++managers;
}

Manager::~Manager() { --managers; }

bool Manager::any() { return managers.load(std::memory_order_relaxed) > 0; }

bool Manager::is_ours() const { return born_ == forks; }

Store* Manager::store(c10::Device device) {
  if (!stores_.contains(device)) stores_.emplace(device, store_for_(device.str()));
  return stores_.at(device).get();
}

EngineMutex& managed_mutex() {
  static EngineMutex& only = *new EngineMutex;
  return only;
}

Managed::Managed(const c10::Storage& storage, Kind of, Totals& totals)
    : kind(of),
      device(storage.device()),
      nbytes(static_cast<Bytes>(storage.nbytes())),
      weak_(storage.getWeakStorageImpl()),
      totals_(totals) {
  ++managed_count;
  totals_.here[kind] += nbytes;
  if (device.is_cpu() && !owns_memory() && is_private_file_mapping(address())) {
    movable_at_ = address();
    is_cold = is_mostly_unread(address(), nbytes);
  }
}

Managed::~Managed() {
  --managed_count;
  move_to(kHere);
  totals_.here[kind] -= nbytes;
  if (placeholder_) munmap(placeholder_, nbytes);
  const std::lock_guard lock(members.lock);
  const auto found = members.by_storage.find(&storage());
  if (found != members.by_storage.end() && found->second.expired()) members.by_storage.erase(found);
}

bool Managed::any() { return managed_count.load(std::memory_order_relaxed) > 0; }

bool Managed::any_away() { return away_bytes.load(std::memory_order_relaxed) > 0; }

std::shared_ptr<Managed> Managed::find(const c10::StorageImpl* storage) {
  if (!any()) return nullptr;
  const std::lock_guard lock(members.lock);
  const auto found = members.by_storage.find(storage);
  return found == members.by_storage.end() ? nullptr : found->second.lock();
}

std::pair<std::shared_ptr<Managed>, bool> Managed::of(const c10::TensorImpl& tensor) {
  const std::lock_guard lock(members.lock);
  const auto found = members.by_tensor.find(&tensor);
  if (found == members.by_tensor.end()) return {};
  return found->second;
}

void Managed::leave(const c10::TensorImpl& tensor) {
  if (!any()) return;
  std::shared_ptr<Managed> managed;  // it may die here, which has to be after the lock is free
  const std::lock_guard lock(members.lock);
  const auto found = members.by_tensor.find(&tensor);
  if (found == members.by_tensor.end()) return;
  managed = std::move(found->second.first);
  members.by_tensor.erase(found);
  std::erase(managed->tensors_, &tensor);
}

void Managed::join(c10::TensorImpl& tensor, bool is_given) {
  const std::shared_ptr<Managed> self = shared_from_this();
  leave(tensor);
  if (!hook(tensor)) return;
  const std::lock_guard lock(members.lock);
  members.by_storage[&storage()] = self;
  members.by_tensor[&tensor] = {self, is_given};
  tensors_.push_back(&tensor);
}

// Each tensor loses its hooks when they are next called.
void Managed::retire() {
  const std::shared_ptr<Managed> self = shared_from_this();
  forget_copy();
  manager.reset();
  const std::lock_guard lock(members.lock);
  for (const c10::TensorImpl* tensor : std::exchange(tensors_, {})) members.by_tensor.erase(tensor);
  members.by_storage.erase(&storage());
}

bool Managed::is_active() const {
  const std::shared_ptr<Manager> alive = manager.lock();
  return alive && alive->is_ours();
}

bool Managed::wants_gradient() const {
  const std::lock_guard lock(members.lock);
  return std::ranges::any_of(tensors_, [&](c10::TensorImpl* tensor) {
    return members.by_tensor.at(tensor).second && tensor->requires_grad();
  });
}

bool Managed::is_trained(bool in_step) const {
  if (!wants_gradient()) return false;
  if (in_step && (c10::GradMode::is_enabled() || backward_id() != -1)) return true;
  const std::lock_guard lock(members.lock);
  return std::ranges::any_of(tensors_, [](c10::TensorImpl* one) { return one->grad().defined(); });
}

bool Managed::is_held_by_python() const {
  const c10::impl::PyObjectSlot& slot = *storage().pyobj_slot();
  return slot.load_pyobj() && !slot.has_unique_reference();
}

bool Managed::has_strangers(int known) const {
  if (!is_named && is_held_by_python()) return true;
  const bool has_object = storage().pyobj_slot()->load_pyobj() != nullptr;
  const std::lock_guard lock(members.lock);
  const auto ours = std::ranges::count(
      tensors_, &storage(), [](const c10::TensorImpl* tensor) { return storage_of(*tensor); });
  return static_cast<int64_t>(weak_.use_count()) > ours + known + (has_object ? 1 : 0);
}

// Shared memory, NumPy's, and a slice of another storage all have an owner as their context.
bool Managed::owns_memory() {
  const c10::DataPtr& data = storage()._mutable_data_ptr_no_checks();
  return data.get() && (data.get() == data.get_context() || data.get() == movable_at_);
}

bool Managed::can_go(int known) {
  return place == kHere && !locks && !stays && !is_cold && size_of(storage()) == nbytes &&
         !flag::is_set(storage()) && owns_memory() && !has_strangers(known);
}

bool Managed::send() {
  const std::shared_ptr<Manager> owner = manager.lock();
  Store* store = owner ? owner->store(device) : nullptr;
  if (!store) return false;
  follow_stream();
  if (kind == kWeight && (!copy_ || doubted_)) {
    Digest now;
    try {
      now = Digest::of_memory(lock(), is_cached(device));
    } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): it can do without
    }
    if (copy_ && (!now || now != digest_)) forget_copy();
    digest_ = std::move(now);
  }
  doubted_ = false;
  if (!copy_) copy_ = store->send(bytes_of(lock()), true);
  return has_copy();
}

bool Managed::drop(int known) {
  if (!send()) return false;
  arrived_ = arrived_ || copy_->arrive();
  if (!arrived_) forget_copy();
  if (!arrived_ || !can_go(known)) return false;
  if (!placeholder_) {
    void* reserved = mmap(nullptr, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) return false;
    placeholder_ = reserved;
  }
  vacate();
  return true;
}

void Managed::vacate() {
  c10::DataPtr away(placeholder_, new std::shared_ptr(shared_from_this()), &release_owner, device);
  const c10::DataPtr data = storage().set_data_ptr(std::move(away));
  skew_ = skew_of(data.get());
  if (stream_) c10::impl::VirtualGuardImpl(device.type()).recordDataPtrOnStream(data, *stream_);
  if (device.is_cpu()) unread(data.get(), nbytes);  // to free it may give no page back
  movable_at_ = nullptr;
  was_away = true;
  move_to(kAway);
}

void Managed::fetch(bool blank) {
  incoming_ = allocate_storage(nbytes, device, skew_);
  stream_.reset();
  follow_stream();
  move_to(kIncoming);
  try {
    if (!blank) copy_->fetch(bytes_of(incoming_));
  } catch (...) {
    recall();
    throw;
  }
  is_blank_ = blank;
}

void Managed::collect() {
  try {
    if (!is_blank_) copy_->collect();
  } catch (...) {
    recall();
    throw;
  }
  const c10::Storage filled = std::exchange(incoming_, {});
  c10::DataPtr data = filled.set_data_ptr(c10::DataPtr(nullptr, device));
  filled.set_nbytes(0);
  movable_at_ = skew_ ? data.get() : nullptr;
  move_to(kHere);
  storage().set_data_ptr(std::move(data));
}

void Managed::recall() {
  copy_->stop();
  incoming_ = {};
  move_to(kAway);
}

void Managed::move_to(Place now) {
  const Bytes change = (Bytes{now == kAway} - (place.exchange(now) == kAway)) * nbytes;
  away_bytes += change;
  totals_.away[kind] += change;
  totals_.here[kind] -= change;
}

void Managed::forget_copy() {
  if (copy_) std::exchange(copy_, nullptr)->stop();
  arrived_ = doubted_ = false;
  digest_ = {};
}

void Managed::doubt_copy() {
  if (!arrived_ || !digest_) return forget_copy();
  doubted_ = true;
}

void Managed::follow_stream() {
  if (device.is_cpu()) return;
  const c10::impl::VirtualGuardImpl streams(device.type());
  const c10::Stream now = streams.getStream(device);
  const std::optional<c10::Stream> before = std::exchange(stream_, now);
  if (!before || *before == now) return;
  c10::Event used(device.type());
  used.record(*before);
  used.block(now);
}

}  // namespace elbowroom
