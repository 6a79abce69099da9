// The engine's locks.
//
// They are taken several times for each operator and seldom contended, so a waiter polls, and to
// unlock is a plain store.
#pragma once

#include <Python.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace elbowroom {

class SpinLock {
 public:
  bool try_lock() { return !taken_.exchange(true, std::memory_order_acquire); }
  void lock() {
    constexpr int kYields = 64;
    constexpr std::chrono::microseconds kNap{50};
    for (int yields = 0; !try_lock(); yields += yields < kYields) {
      yields < kYields ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
    }
  }
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> taken_ = false;
};

// Takes a mutex whose holder may need the GIL.
template <class Mutex>
void lock_without_gil(Mutex& mutex) {
  if (mutex.try_lock()) return;
  PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  mutex.lock();
  if (state) PyEval_RestoreThread(state);
}

// Recursive. Its holder may need the GIL, to free a tensor or to call a tier, so nobody waits for
// it with the GIL. Another thread that held it at a fork does not exist in the child, which finds
// it open.
class EngineMutex {
 public:
  EngineMutex() {
    static const int registered = pthread_atfork(nullptr, nullptr, [] {
      ++forks;
      survivor = std::this_thread::get_id();
    });
    std::ignore = registered;
  }

  void lock() { take(true); }
  bool try_lock() { return take(false); }
  void unlock() {
    if (!--depth_) open();
  }
  // For its holder: whether that has taken it only once.
  bool is_outermost() const { return depth_ == 1; }

 private:
  bool take(bool waits) {
    if (born_ != forks) {
      born_ = forks;
      if (owner_.load() != survivor) open();
    }
    const std::thread::id self = std::this_thread::get_id();
    if (owner_.load(std::memory_order_relaxed) != self) {
      if (waits) lock_without_gil(spin_);
      if (!waits && !spin_.try_lock()) return false;
      owner_.store(self, std::memory_order_relaxed);
      depth_ = 0;
    }
    ++depth_;
    return true;
  }
  void open() {
    owner_.store({}, std::memory_order_relaxed);
    spin_.unlock();
  }

  static inline int forks = 0;
  static inline std::thread::id survivor;  // of the latest fork
  int born_ = forks, depth_ = 0;
  std::atomic<std::thread::id> owner_;
  SpinLock spin_;
};

}  // namespace elbowroom
