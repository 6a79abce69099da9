// The pool on a toy framework whose tensors are hashes. `make sanitize` builds and runs this.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <list>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>
#include <unordered_set>

#include "pool/pool.h"

#define CHECK(...) ((__VA_ARGS__) ? void() : fail(__LINE__, #__VA_ARGS__))

namespace elbowroom {
namespace {

thread_local int running_seed = -1;

[[noreturn]] void fail(int line, const char* claim) {
  std::fprintf(stderr, "%s:%d: failed, with seed %d: %s\n", __FILE__, line, running_seed, claim);
  std::abort();
}

using Content = uint64_t;

Content mix(Content a, Content b) { return ((a << 7 | a >> 57) ^ b) * 0x9e3779b97f4a7c15 + 1; }

struct Failure {};  // of a kernel or a transfer
struct Lost {};

template <class Error, class Function>
std::optional<Error> thrown_by(const Function& function) {
  try {
    function();
  } catch (const Error& error) {
    return error;
  }
  return {};
}

struct Memory final : Gauge {
  Bytes level() override { return nbytes; }
  Bytes nbytes = 0;
};

struct ToyValue;

struct Storage {
  Storage(Memory& in, Bytes size, Content bits) : memory(in), nbytes(size), content(bits) {
    memory.saw(memory.nbytes += nbytes);
  }
  ~Storage() { memory.nbytes -= nbytes; }

  Memory& memory;
  Bytes nbytes;
  Content content;
  Ref<ToyValue> current;
};

struct ToyValue final : Value {
  ToyValue(std::unordered_set<Value*>& all, Bytes size)
      : Value(size, Reason::kExisting), live(all) {
    live.insert(this);
  }
  ~ToyValue() override { live.erase(this); }
  bool is_present() const override { return !home.expired(); }
  bool hold() override { return (storage = home.lock()) != nullptr; }
  void release() override { std::exchange(storage, nullptr); }
  void house(std::shared_ptr<Storage> place) {
    place->current = Ref<ToyValue>(this);
    home = storage = std::move(place);
  }

  std::unordered_set<Value*>& live;
  std::weak_ptr<Storage> home;
  std::shared_ptr<Storage> storage, packed_storage;
};

ToyValue& toy_value(Value& value) { return static_cast<ToyValue&>(value); }

// `expected` is what the storage would hold with no pool.
struct Tensor {
  std::shared_ptr<Storage> storage;
  std::shared_ptr<Content> expected;
};

struct Handle {
  Ref<ToyValue> value;
  std::shared_ptr<Content> expected;
  int64_t position;
};

struct Call {
  Bytes nbytes = 1;
  double cost = 1;
  int results = 1;
  bool in_place = false, repeatable = true, mask = false;
};

class Toy final : public Backend {
 public:
  explicit Toy(Bytes room, bool soft = false) {
    account->tensors = memory;
    account->ceilings = {soft ? std::make_shared<Threshold>(memory, room, [this] { ++warnings; })
                              : std::make_shared<Ceiling>(memory, room)};
    pool.accounts.add(account);
    pool.update_accounts();
  }

  ~Toy() override {
    while (!handles.empty()) drop(handles.begin());
    CHECK(values.empty() && !memory->nbytes && !offloaded.nbytes);
    CHECK(!pool.totals.absent && !pool.totals.surplus && !pool.totals.held);
  }

  using Saved = std::list<Handle>::iterator;

  Ceiling& ceiling() { return *account->ceilings.front(); }

  Tensor source(Bytes nbytes = 0) {
    pool.make_room(nbytes);
    const Content content = mix(++sources_, 0);
    Tensor tensor{allocate(nbytes, content), std::make_shared<Content>(content)};
    new_value(tensor.storage);
    return tensor;
  }

  // Returns the last result. Any others are saved.
  Tensor op(const std::vector<Tensor>& inputs, Call call = {}) {
    const auto recipe = make_ref<Recipe>();
    recipe->need = call.in_place ? 0 : call.nbytes * call.results;
    recipe->cost = call.cost;
    pool.offloader.send_planned();
    pool.make_room(recipe->need);
    for (const Tensor& input : inputs) {
      CHECK(input.storage->content == *input.expected);
      recipe->read(*input.storage->current);
    }
    if (call.in_place) pool.preserve(*inputs[0].storage->current, 0);
    pool.accounts.count_operator(call.cost);
    pool.record(*recipe);
    std::vector<Content> read;
    for (const Input& input : recipe->inputs) {
      const auto has = [&](auto& one) { return one.storage->current.get() == input.value.get(); };
      read.push_back(std::ranges::find_if(inputs, has)->storage->content);
    }
    Tensor result;
    for (int index = 0; index < (call.in_place ? 1 : call.results); ++index) {
      if (index) save(result);
      const Content content = compute(*recipe, read, index);
      if (call.in_place) {
        overwrite(result = inputs[0], content);
        recipe->inputs[0].overwritten = true;
      } else {
        result = {allocate(call.nbytes, content), std::make_shared<Content>(content)};
        new_value(result.storage);
      }
      ToyValue& value = *result.storage->current;
      value.movable = value.added = true;
      if (call.repeatable) recipe->make(value);
      if (call.repeatable && call.mask && value.nbytes > 2) pool.allow_packing(value, {1, 1, 0.1});
      pool.offer(value);
    }
    pool.offloader.send_ahead(recipe->need, call.cost);
    return result;
  }

  Saved save(const Tensor& tensor) {
    pool.save(*tensor.storage->current);
    return handles.insert(handles.end(), {tensor.storage->current, tensor.expected, pool.position});
  }

  Tensor load(Saved saved) {
    ++pool.loads;
    pool.position = saved->position;
    pool.restore(*saved->value);
    Tensor tensor{saved->value->storage, saved->expected};
    CHECK(tensor.storage && tensor.storage->content == *tensor.expected);
    pool.offloader.fetch_ahead();
    return tensor;
  }

  void drop(Saved saved) {
    pool.drop(*saved->value);
    handles.erase(saved);
  }

  void backward() {
    for (; !handles.empty(); drop(std::prev(handles.end()))) load(std::prev(handles.end()));
  }

  // What holds between any two calls.
  void audit() {
    Bytes absent = 0;
    for (const Value* value : values) {
      int readers = 0;
      for (const Input* reader = value->readers; reader; reader = reader->next) ++readers;
      CHECK(value->references == value->handles + readers && !value->locks);
      CHECK(value->held == (static_cast<const ToyValue*>(value)->storage != nullptr));
      CHECK((value->references > 0) == (value->held || value->pending || value->is_stored()));
      const bool incoming = value->offloaded && value->offloaded->incoming;
      if (value->handles && !value->held && !incoming) absent += value->nbytes;
    }
    CHECK(pool.totals.absent == absent);
  }

  std::shared_ptr<Storage> allocate(Bytes nbytes, Content content) {
    CHECK(ceiling().fits(nbytes));
    return std::make_shared<Storage>(*memory, nbytes, content);
  }

  std::shared_ptr<Memory> memory = std::make_shared<Memory>();
  Memory offloaded;
  std::unordered_set<Value*> values;
  std::shared_ptr<Account> account = std::make_shared<Account>();
  Pool pool{*this};
  std::list<Handle> handles;
  std::function<bool()> fails = [] { return false; };  // asked in each replay and transfer
  bool fails_in_place = false;
  int warnings = 0, copies = 0;

 private:
  static Content compute(const Recipe& recipe, const std::vector<Content>& read, size_t index) {
    return std::accumulate(read.begin(), read.end(), mix(recipe.position, index), mix);
  }

  void new_value(const std::shared_ptr<Storage>& storage) {
    storage->current = make_ref<ToyValue>(values, storage->nbytes);
    storage->current->home = storage;
  }

  void overwrite(const Tensor& tensor, Content content) {
    const Ref<ToyValue> old = tensor.storage->current;
    if (old->home.lock() == tensor.storage) old->home.reset();
    *tensor.expected = tensor.storage->content = content;
    new_value(tensor.storage);
    for (Handle& handle : handles) {
      if (handle.value.get() == old.get()) handle.value = tensor.storage->current;
    }
    pool.supersede(*old, *tensor.storage->current);
  }

  void replay(Recipe& recipe) override {
    std::vector<Content> read;
    std::shared_ptr<Storage> overwritten;
    for (const Input& input : recipe.inputs) {
      ToyValue& source = toy_value(*input.value);
      CHECK(source.storage != nullptr);
      read.push_back(source.storage->content);
      if (!input.overwritten) continue;
      if (input.expendable) source.home.reset();
      overwritten = input.expendable ? std::move(source.storage) : allocate(source.nbytes, 0);
      CHECK(overwritten.use_count() == 1);
    }
    if ((!overwritten || fails_in_place) && fails()) throw Failure();
    for (size_t index = 0; index < recipe.outputs.size(); ++index) {
      Value* made = recipe.outputs[index];
      if (!made || !made->pending || made->is_present()) continue;
      toy_value(*made).house(overwritten ? overwritten : allocate(made->nbytes, 0));
      toy_value(*made).storage->content = compute(recipe, read, index);
    }
  }

  void check(Value& /*value*/) override {}
  void vouch(Value& /*value*/) override {}
  bool isolate(Value& value) override { return toy_value(value).storage.use_count() == 1; }
  void keep_copy(Value& value) override {
    ++copies;
    toy_value(value).house(allocate(value.nbytes, toy_value(value).storage->content));
  }
  bool pack(Value& value) override {
    ToyValue& mask = toy_value(value);
    if (!fails()) mask.packed_storage = allocate(mask.packing.nbytes, ~mask.storage->content);
    return mask.packed_storage != nullptr;
  }
  void unpack(Value& value) override {
    if (fails()) throw Failure();
    toy_value(value).house(allocate(value.nbytes, ~toy_value(value).packed_storage->content));
  }
  void drop_packed(Value& value) override { toy_value(value).packed_storage = nullptr; }
  void evicted(Value& value) override { CHECK(!value.is_present()); }
  void refuse(Account& /*account*/, const Breach& breach) override { throw breach; }
  void give_up(const char* /*why*/) override {
    CHECK(fails_in_place);
    throw Lost();
  }

  Content sources_ = 0;
};

class ToyCopy final : public OffloadedCopy {
 public:
  ToyCopy(Toy& toy, const std::shared_ptr<Storage>& from)
      : toy_(toy), from_(from), stored_(toy.offloaded, from->nbytes, from->content) {}
  bool arrive() override {
    CHECK(!from_.expired() && from_.lock()->content == stored_.content);
    return !toy_.fails();
  }
  bool fetch(bool /*ahead*/) override {
    CHECK(arrived);
    into_ = toy_.allocate(stored_.nbytes, stored_.content);
    return true;
  }
  void collect(Value& value) override {
    if (toy_.fails()) throw Failure();
    toy_value(value).house(std::move(into_));
  }
  void stop() override { into_ = nullptr; }

 private:
  Toy& toy_;
  std::weak_ptr<Storage> from_;
  Storage stored_;
  std::shared_ptr<Storage> into_;
};

struct ToyTier final : Tier {
  ToyTier(Toy& of, Bytes size) : toy(of), room(size) {}
  Speed speed() override { return {0.05, 0.05, 0.05, 0.001}; }
  std::unique_ptr<OffloadedCopy> send(Value& value) override {
    if (toy.offloaded.nbytes + value.nbytes > room) return nullptr;
    return std::make_unique<ToyCopy>(toy, toy_value(value).storage);
  }

  Toy& toy;
  Bytes room;
};

// Does one random thing at a time, and goes on after a refusal or a failure.
class Program {
 public:
  Program(Toy& toy, int seed) : toy_(toy), random_(seed), weight_(toy.source()) {
    registers_.assign(4, weight_);
  }

  void step() {
    try {
      act();
    } catch (const Breach& breach) {
      CHECK(breach.kind != Breach::kOvershoot);
      ++refusals;
      if (!toy_.handles.empty()) toy_.drop(any_handle());
      any_register() = weight_;
    } catch (const Failure&) {
      ++failures;
    }
    toy_.audit();
  }

  int refusals = 0, failures = 0;

 private:
  int below(size_t count) { return static_cast<int>(random_() % count); }
  Tensor& any_register() { return registers_[below(registers_.size())]; }
  Toy::Saved any_handle() { return std::next(toy_.handles.begin(), below(toy_.handles.size())); }

  void act() {
    const int choice = below(24);
    if (choice == 0) {
      any_register() = toy_.source(1 + below(4));
    } else if (choice == 1) {
      toy_.pool.evict(1 + below(40));
    } else if (choice == 2 && !toy_.handles.empty()) {
      toy_.drop(any_handle());
    } else if (choice <= 5 && !toy_.handles.empty()) {
      const Tensor loaded = toy_.load(any_handle());
      if (below(2)) any_register() = loaded;
    } else {
      std::vector<Tensor> inputs(1 + below(3));
      for (Tensor& input : inputs) input = any_register();
      const Call call{1 + below(6), 0.5 + below(4), below(8) ? 1 : 2,
                      !below(4),    !!below(12),    !below(4)};
      const Tensor result = toy_.op(inputs, call);
      if (below(3)) toy_.save(result);
      any_register() = result;
    }
  }

  Toy& toy_;
  std::mt19937 random_;
  Tensor weight_;
  std::vector<Tensor> registers_;
};

void add_tier(Toy& toy, Bytes room) {
  toy.account->tier = std::make_shared<ToyTier>(toy, room);
  toy.pool.update_accounts();
}

// Whatever was refused or has failed, all that is saved can still be had.
void finish(Toy& toy) {
  CHECK(toy.account->evictions > 0);
  toy.fails = [] { return false; };
  toy.pool.new_step();
  while (thrown_by<Breach>([&] { toy.backward(); })) {
    toy.audit();
    toy.ceiling().size += 4;
    toy.pool.new_step();
  }
}

void any_program_reads_back_what_it_would_without_a_budget(int first, int count, bool failing) {
  int64_t replays = 0, packed = 0, offloaded = 0, copies = 0, refusals = 0, failures = 0;
  for (running_seed = first; running_seed < first + count; ++running_seed) {
    std::mt19937 random(running_seed);
    Toy toy(static_cast<Bytes>(30 + random() % 90));
    if (running_seed % 3) add_tier(toy, running_seed % 3 == 1 ? 20 : kUnlimited);
    if (failing) toy.fails = [&] { return random() % 16 == 0; };
    {
      Program program(toy, running_seed);
      for (int step = 0; step < 150; ++step) program.step();
      refusals += program.refusals;
      failures += program.failures;
    }
    finish(toy);
    replays += toy.account->recomputed_ops;
    packed += toy.account->packed_bytes;
    offloaded += toy.account->offloaded_bytes;
    copies += toy.copies;
  }
  running_seed = -1;
  CHECK(replays && packed && offloaded && copies && refusals && (failures > 0) == failing);
}

void threads_share_a_pool_under_one_lock_and_need_none_for_their_own() {
  Toy toy(200);
  add_tier(toy, 100);
  std::mutex mutex;
  const auto work = [&](int seed) {
    std::unique_lock lock(mutex);
    Program program(toy, seed);
    for (int step = 0; step < 200; ++step) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
      program.step();
    }
  };
  std::vector<std::thread> threads;
  for (int seed = 0; seed < 3; ++seed) {
    threads.emplace_back(work, seed);
    threads.emplace_back(any_program_reads_back_what_it_would_without_a_budget, 20 * seed, 20,
                         false);
  }
  for (std::thread& thread : threads) thread.join();
  finish(toy);
}

// Every result is saved. Returns the input.
Tensor chain(Toy& toy, int length, Call call = {}) {
  const Tensor input = toy.source();
  Tensor last = input;
  for (int index = 0; index < length; ++index) toy.save(last = toy.op({last}, call));
  return input;
}

void a_long_chain_needs_no_recursion() {
  constexpr int kLength = 50'000;
  for (const bool replayed : {true, false}) {
    Toy toy(3);
    const Tensor input = toy.source();
    Tensor last = input;
    for (int index = 0; index < kLength; ++index) last = toy.op({last}, {.cost = 1e-9});
    const Toy::Saved saved = toy.save(last);
    last = {};
    CHECK(toy.pool.evict(1) == 1);
    if (replayed) toy.load(saved);
    CHECK(toy.account->recomputed_ops == (replayed ? kLength : 0));
  }
}

void on_a_small_stack(void (*check)()) {
  pthread_attr_t attributes;
  pthread_t thread;
  const auto run = [](void* function) -> void* {
    (*static_cast<void (**)()>(function))();
    return nullptr;
  };
  CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, 256 << 10));
  CHECK(!pthread_create(&thread, &attributes, run, &check) && !pthread_join(thread, nullptr));
  pthread_attr_destroy(&attributes);
}

void a_replay_that_fails_midway_can_be_taken_up_again() {
  for (int failing = 1; failing <= 10; ++failing) {
    Toy toy(100);
    const Tensor input = chain(toy, 10);
    CHECK(toy.pool.evict(100) == 10);
    toy.fails = [calls = 0, failing]() mutable { return ++calls == failing; };
    CHECK(thrown_by<Failure>([&] { toy.backward(); }));
    toy.audit();
    toy.backward();
    CHECK(toy.account->recomputed_ops == 11);
  }
}

// The kernel may have spoilt its input, which then has to be rebuilt too.
void a_replay_that_fails_in_place_gives_the_right_value_later_or_an_error() {
  for (const bool input_stays : {true, false}) {
    Toy toy(100);
    Tensor input = toy.source();
    const Toy::Saved saved = toy.save(toy.op({toy.op({input})}, {.in_place = true}));
    CHECK(toy.pool.evict(1) == 1);
    if (!input_stays) input = {};
    toy.fails_in_place = true;
    toy.fails = [calls = 0]() mutable { return ++calls == 2; };
    CHECK(thrown_by<Failure>([&] { toy.load(saved); }));
    CHECK(!thrown_by<Lost>([&] { toy.load(saved); }) == input_stays);
  }
}

void work_for_each_operator_does_not_grow_with_depth() {
  const auto walks_for_each = [](int length) {
    Toy toy(length / 10);
    const uint64_t before = new_visit();
    const Tensor input = chain(toy, length);
    toy.backward();
    CHECK(toy.account->evictions > 0);
    return static_cast<double>(new_visit() - before) / length;
  };
  CHECK(walks_for_each(10'000) <= 1.2 * walks_for_each(1000));
}

void what_the_program_holds_or_cannot_be_rebuilt_stays() {
  Toy toy(100);
  const Tensor input = toy.source();
  Tensor held = toy.op({input});
  toy.save(held);
  const Toy::Saved orphan = toy.save(toy.op({toy.source()}));
  CHECK(toy.pool.evict(100) == 0 && orphan->value->why == Reason::kInputGone);
  held = {};
  CHECK(toy.pool.evict(100) == 1);
}

void dropping_the_handles_frees_all() {
  Toy toy(10);
  const std::weak_ptr<Storage> input = chain(toy, 50).storage;
  CHECK(toy.account->evictions > 0 && !input.expired());
  while (!toy.handles.empty()) toy.drop(toy.handles.begin());
  CHECK(input.expired() && toy.values.empty() && !toy.memory->nbytes);
}

void overwriting_a_source_keeps_the_smaller_of_it_and_its_dependents() {
  for (const Bytes weight : {10, 1}) {
    Toy toy(100);
    const Tensor input = toy.source(weight);
    const Toy::Saved saved = toy.save(toy.op({input}, {.nbytes = 5}));
    CHECK(toy.pool.evict(5) == 5);
    toy.op({input}, {.in_place = true});
    CHECK(toy.account->recomputed_ops == (weight > 5));
    CHECK(toy.memory->nbytes == weight + std::min<Bytes>(weight, 5));
    toy.load(saved);
  }
}

void a_budget_that_would_thrash_is_refused() {
  Toy toy(2);
  const Tensor input = chain(toy, 2000);
  const auto breach = thrown_by<Breach>([&] { toy.backward(); });
  CHECK(breach && breach->kind == Breach::kHopeless && toy.account->recomputed_ops < 21 * 2000);
  toy.audit();
}

void a_refusal_gives_the_least_budget() {
  Toy toy(10);
  const Tensor held = toy.op({toy.source()}, {.nbytes = 7});
  const auto breach = thrown_by<Breach>([&] { toy.op({held}, {.nbytes = 6}); });
  CHECK(breach && breach->kind == Breach::kNoRoom && breach->level + breach->nbytes == 13);
}

void a_threshold_that_cannot_be_kept_warns_once_and_does_not_thrash() {
  for (const Bytes size : {1, 3}) {
    Toy toy(size, true);
    const Tensor input = chain(toy, 2000);
    toy.backward();
    CHECK(toy.warnings == 1 && toy.ceiling().peak < 1000);
    CHECK(0 < toy.account->recomputed_ops && toy.account->recomputed_ops < 10 * 2000);
  }
}

}  // namespace
}  // namespace elbowroom

int main() {
  using namespace elbowroom;
  what_the_program_holds_or_cannot_be_rebuilt_stays();
  dropping_the_handles_frees_all();
  overwriting_a_source_keeps_the_smaller_of_it_and_its_dependents();
  a_refusal_gives_the_least_budget();
  a_budget_that_would_thrash_is_refused();
  a_threshold_that_cannot_be_kept_warns_once_and_does_not_thrash();
  work_for_each_operator_does_not_grow_with_depth();
  on_a_small_stack(a_long_chain_needs_no_recursion);
  a_replay_that_fails_midway_can_be_taken_up_again();
  a_replay_that_fails_in_place_gives_the_right_value_later_or_an_error();
  any_program_reads_back_what_it_would_without_a_budget(0, 600, false);
  threads_share_a_pool_under_one_lock_and_need_none_for_their_own();
  any_program_reads_back_what_it_would_without_a_budget(1000, 400, true);
  std::puts("the pool passed its checks");
}
