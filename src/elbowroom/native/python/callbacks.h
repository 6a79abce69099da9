// Calling Python from the engine: on any thread, with or without the GIL, also inside a kernel.
//
// A Python error travels back through PyTorch as `py::error_already_set`, which is no type that a
// kernel catches by name.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <memory>

namespace at {
class Tensor;
}  // namespace at

namespace elbowroom {

namespace py = pybind11;

// A Python object that may be dropped on any thread, and after the interpreter has ended.
class Held {
 public:
  explicit Held(const py::handle& object) : object_(object.inc_ref().ptr(), &drop) {}
  py::handle get() const { return object_.get(); }

 private:
  static void drop(PyObject* object) {
    if (!Py_IsInitialized()) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(object);
    PyGILState_Release(state);
  }

  std::shared_ptr<PyObject> object_;
};

// Every call goes through this Python function, which keeps Dynamo and function modes out.
inline py::handle shield;

// Needs the GIL.
template <class... Args>
py::object call_python(const py::handle& function, Args&&... args) {
  return shield(function, std::forward<Args>(args)...);
}

// Null for None.
template <class Result, class... Args>
std::function<Result(Args...)> callback(const py::object& function) {
  if (function.is_none()) return nullptr;
  return [held = Held(function)](const Args&... args) -> Result {
    const py::gil_scoped_acquire gil;
    const py::object result = call_python(held.get(), args...);
    if constexpr (!std::is_void_v<Result>) return result.cast<Result>();
  };
}

bool is_tensor(const py::handle& object);
// Throws a `TypeError` unless it is one.
const at::Tensor& tensor_of(const py::handle& object);

void bind_addresses(py::module_& module);
void bind_graphs(py::module_& module);
void bind_kernels(py::module_& module);
void bind_managed(py::module_& module);
void bind_blocks(py::module_& module);
void bind_stores(py::module_& module);
void bind_simulator(py::module_& module);

}  // namespace elbowroom
