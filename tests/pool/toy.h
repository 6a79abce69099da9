// A toy framework for the pool, whose tensors are hashes.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <list>
#include <numeric>
#include <unordered_set>

#include "pool/pool.h"

#define CHECK(...) ((__VA_ARGS__) ? void() : fail(__LINE__, #__VA_ARGS__))

namespace elbowroom {

inline thread_local int running_seed = -1;

[[noreturn]] inline void fail(int line, const char* claim) {
  std::fprintf(stderr, "%s:%d: failed, with seed %d: %s\n", __FILE__, line, running_seed, claim);
  std::abort();
}

using Content = uint64_t;

inline Content mix(Content a, Content b) {
  return ((a << 7 | a >> 57) ^ b) * 0x9e3779b97f4a7c15 + 1;
}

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

inline ToyValue& toy_value(Value& value) { return static_cast<ToyValue&>(value); }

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

  void check(Value& /*value*/, bool /*going*/) override {}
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

}  // namespace elbowroom
