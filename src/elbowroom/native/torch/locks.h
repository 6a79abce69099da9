// The engine's lock.
//
// Its holder may need the GIL, to free a tensor or to call a tier. So nobody waits for it with the
// GIL. A thread that held it at a fork does not exist in the child, which starts with it open.
#pragma once

#include <Python.h>
#include <pthread.h>

#include <mutex>
#include <new>

namespace elbowroom {

// Takes a mutex whose holder may need the GIL.
template <class Mutex>
void lock_without_gil(Mutex& mutex) {
  if (mutex.try_lock()) return;
  PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  mutex.lock();
  if (state) PyEval_RestoreThread(state);
}

class EngineMutex {
 public:
  EngineMutex() {
    static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
    std::ignore = registered;
  }

  // Returns true if this is the first time since a fork.
  bool lock() {
    const bool forked = born_ != forks;
    if (forked) {
      born_ = forks;
      new (&mutex_) std::recursive_mutex;
    }
    lock_without_gil(mutex_);
    return forked;
  }
  void unlock() { mutex_.unlock(); }

 private:
  static inline int forks = 0;
  int born_ = forks;
  std::recursive_mutex mutex_;
};

}  // namespace elbowroom
