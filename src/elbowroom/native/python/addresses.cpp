// The numbers that Python objects hold, and that may be addresses. torch/addresses.py says where
// the search starts. It follows what the collector would, nearest first, and calls no method.
#include <c10/util/flat_hash_map.h>

#include <bit>

#include "python/callbacks.h"
#include "torch/internals.h"

namespace elbowroom {
namespace {

constexpr uint64_t kLowestAddress = uint64_t{1} << 22, kHighestAddress = uint64_t{1} << 57;
constexpr Py_ssize_t kLargestBuffer = 1 << 20;

class Search {
 public:
  Search(const py::type& tensor, size_t most, bool follows_names)
      : tensor_(reinterpret_cast<PyTypeObject*>(tensor.ptr())),
        steps_left_(most),
        follows_names_(follows_names) {}

  py::tuple run(const py::list& roots) {
    meet(roots.ptr());
    for (size_t next = 0; next < todo_.size() && steps_left_; ++next) open(todo_[next].ptr());
    return py::make_tuple(numbers_, tables_, steps_left_ > 0);
  }

 private:
  // Returns whether to stop.
  int meet(PyObject* thing) {
    if (!steps_left_) return 1;
    --steps_left_;
    if (!thing || PyUnicode_Check(thing) || PyType_Check(thing) || PyModule_Check(thing) ||
        PyCode_Check(thing) || PyFrame_Check(thing) || thing == Py_None ||
        (PyDict_Check(thing) && !PyDict_GET_SIZE(thing))) {
      return 0;
    }
    if (PyLong_Check(thing)) {
      int overflow = 0;
      add(PyLong_AsLongLongAndOverflow(thing, &overflow));
    } else if (PyFloat_Check(thing)) {
      const double number = PyFloat_AS_DOUBLE(thing);
      if (number > 0 && number < kHighestAddress) add(static_cast<uint64_t>(number));
    } else if (seen_.insert(thing).second) {
      todo_.push_back(py::reinterpret_borrow<py::object>(thing));
    }
    return 0;
  }

  void open(PyObject* thing) {
    if (PyObject_TypeCheck(thing, tensor_)) {
      if (c10::isIntegralType(from_python(thing).scalar_type(), false)) tables_.append(thing);
    } else if (PyFunction_Check(thing)) {
      meet(PyFunction_GET_CLOSURE(thing));
      meet(PyFunction_GET_DEFAULTS(thing));
      meet(PyFunction_GET_KW_DEFAULTS(thing));
      if (follows_names_) meet_globals(thing);
    } else {
      if (PyObject_CheckBuffer(thing)) read_buffer(thing);
      if (!PyObject_IS_GC(thing) || !Py_TYPE(thing)->tp_traverse) return;
      const auto visit = [](PyObject* part, void* self) {
        return static_cast<Search*>(self)->meet(part);
      };
      Py_TYPE(thing)->tp_traverse(thing, visit, this);
    }
  }

  // The data and the helpers that a function names, and the data that it names in a module.
  void meet_globals(PyObject* function) {
    const py::tuple names = py::getattr(PyFunction_GET_CODE(function), "co_names");
    for (const py::handle& name : names) {
      PyObject* named = PyDict_GetItem(PyFunction_GET_GLOBALS(function), name.ptr());
      if (named && (PyFunction_Check(named) || !PyCallable_Check(named))) meet(named);
      if (!named || !PyModule_Check(named)) continue;
      for (const py::handle& attribute : names) {
        PyObject* inner = PyDict_GetItem(PyModule_GetDict(named), attribute.ptr());
        if (inner && !PyCallable_Check(inner)) meet(inner);
      }
    }
  }

  // Of NumPy, ctypes, `array` or `struct`. A packed address may follow a field of four bytes.
  void read_buffer(PyObject* thing) {
    Py_buffer view;
    if (PyObject_GetBuffer(thing, &view, PyBUF_FULL_RO)) return PyErr_Clear();
    std::vector<char> bytes(view.len <= kLargestBuffer ? view.len : 0);
    if (!bytes.empty() && PyBuffer_ToContiguous(bytes.data(), &view, view.len, 'C')) {
      PyErr_Clear();
      bytes.clear();
    }
    // A ctypes object may call any word a `py_object`, so only NumPy is believed.
    const bool objects = view.format && !std::strcmp(view.format, "O") &&
                         !std::strcmp(Py_TYPE(thing)->tp_name, "numpy.ndarray");
    PyBuffer_Release(&view);
    uint64_t word = 0;
    for (size_t at = 0; at + sizeof word <= bytes.size(); at += objects ? 8 : 4) {
      std::memcpy(&word, bytes.data() + at, sizeof word);
      objects ? void(meet(std::bit_cast<PyObject*>(word))) : add(word);
    }
  }

  void add(uint64_t number) {
    if (number >= kLowestAddress && number < kHighestAddress) numbers_.push_back(number);
  }

  PyTypeObject* tensor_;
  size_t steps_left_;
  bool follows_names_;
  std::vector<py::object> todo_;
  ska::flat_hash_set<PyObject*> seen_;
  std::vector<uint64_t> numbers_;
  py::list tables_;
};

}  // namespace

void bind_addresses(py::module_& module) {
  // Gives the numbers, the integer tensors, and whether `most` references were enough.
  module.def("search", [](const py::list& roots, const py::type& tensor, size_t most, bool names) {
    return Search(tensor, most, names).run(roots);
  });
}

}  // namespace elbowroom
