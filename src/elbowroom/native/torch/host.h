// What every engine asks of Python. None of it is asked for an ordinary operator, but the place
// under `detail`.
#pragma once

#include <Python.h>
//
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace elbowroom {

// How a tensor is being saved.
struct Saving {
  bool is_input;  // of the node that saves it
  bool stays;     // its backward could tell a rebuilt tensor from this one
  bool by_function = false;
};

// The numbers that a custom function keeps for its backward, and that may be addresses.
struct Addresses {
  std::vector<uintptr_t> sorted;
  bool complete;  // or it keeps too much to search
};

// What code wants of a hooked tensor's storage or address.
enum class Intent : uint8_t {
  kUnknown,
  kName,   // only to tell it from others
  kTrace,  // as that, and its size
  kCopy,   // to read it through the storage or the alias that it holds meanwhile
};

struct Host {
  // For a tensor that a custom function or a checkpoint saves. Nothing for any other.
  std::function<std::optional<Saving>(const at::Tensor&)> saving;
  // Those of the function that is saving this tensor.
  std::function<Addresses(const at::Tensor&)> addresses;
  // For releases whose C++ cannot tell: whether the current stream is being captured.
  std::function<bool()> is_capturing;
  // The number of the module and source line that this thread is at. It is given a number that
  // changes from step to step.
  std::function<int(int64_t)> place;
  // That of the Python code that this thread is in. It is told whether a pointer is asked for.
  std::function<Intent(bool)> intent;
  // Whether Python runs its signal handlers on this thread; the signals that have one; and running
  // those that are due.
  std::function<bool()> is_main_thread;
  std::function<std::vector<int>()> handled_signals;
  std::function<void()> run_signal_handlers;
  // Throws `er.CannotRecompute`.
  std::function<void(const std::string&)> cannot_recompute;
  // Calls a function for Python. If that throws, sets the Python error and returns null.
  std::function<PyObject*(c10::function_ref<PyObject*()>)> guarded;
};

inline Host& host() {
  static Host& only = *new Host;  // never freed: it holds Python objects
  return only;
}

[[noreturn]] inline void cannot_recompute(const std::string& why) {
  host().cannot_recompute(why);
  throw std::runtime_error(why);
}

}  // namespace elbowroom
