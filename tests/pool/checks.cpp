// What the pool promises. `make sanitize` builds and runs this.
#include <pthread.h>

#include <mutex>
#include <random>
#include <thread>

#include "toy.h"

namespace elbowroom {
namespace {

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

void an_excess_is_reported_while_it_lasts_and_not_after() {
  Toy toy(10);
  auto unseen = std::make_unique<Storage>(*toy.memory, 15, 0);
  CHECK(toy.ceiling().overshoot());
  toy.memory->saw(15);
  CHECK(toy.ceiling().overshoot());
  toy.memory->saw(16);
  unseen = nullptr;
  CHECK(!toy.ceiling().overshoot() && toy.ceiling().peak == 16);
  toy.memory->saw(12);
  CHECK(toy.ceiling().overshoot());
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
  an_excess_is_reported_while_it_lasts_and_not_after();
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
