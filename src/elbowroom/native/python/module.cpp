// The extension module. torch/engine.py loads it, and calls `install` first.
#include <csignal>

#include "python/callbacks.h"
#include "torch/deferred.h"
#include "torch/session.h"

namespace elbowroom {
namespace {

py::handle tensor_type;

void connect_host(const py::kwargs& given) {
  host().place = callback<int, int64_t>(given["place"]);
  host().is_capturing = callback<bool>(given["is_capturing"]);
  host().intent = [ask = callback<int, bool>(given["intent"])](bool for_pointer) {
    return Py_IsInitialized() ? static_cast<Intent>(ask(for_pointer)) : Intent::kUnknown;
  };
  host().saving = [held =
                       Held(given["saving"])](const at::Tensor& tensor) -> std::optional<Saving> {
    const py::gil_scoped_acquire gil;
    const py::object how =
        call_python(held.get(), py::reinterpret_steal<py::object>(to_python(tensor)));
    if (how.is_none()) return {};
    const auto [is_input, stays, by_function] = how.cast<std::tuple<bool, bool, bool>>();
    return Saving{is_input, stays, by_function};
  };
  host().addresses = [held = Held(given["addresses"])](const at::Tensor& tensor) -> Addresses {
    const py::gil_scoped_acquire gil;
    const py::object found =
        call_python(held.get(), py::reinterpret_steal<py::object>(to_python(tensor)));
    auto [sorted, complete] = found.cast<std::pair<std::vector<uintptr_t>, bool>>();
    return {std::move(sorted), complete};
  };
  host().cannot_recompute = [held = Held(given["cannot_recompute"])](const std::string& why) {
    const py::gil_scoped_acquire gil;
    PyErr_SetString(held.get().ptr(), why.c_str());
    throw py::error_already_set();
  };
  host().guarded = [](c10::function_ref<PyObject*()> function) -> PyObject* {
    try {
      return function();
    } catch (py::error_already_set& failure) {
      failure.restore();
    } catch (const std::exception& failure) {
      PyErr_SetString(PyExc_RuntimeError, failure.what());
    }
    return nullptr;
  };
}

// None of this runs Python code, before which a handler could run.
void connect_signals(const py::kwargs& given) {
  host().is_main_thread = [main = given["main_thread"].cast<uint64_t>()] {
    return PyThread_get_thread_ident() == main && Py_IsInitialized();
  };
  host().handled_signals = [handler = Held(py::module_::import("_signal").attr("getsignal"))] {
    const py::gil_scoped_acquire gil;
    std::vector<int> found;
    for (int number = 1; number < NSIG; ++number) {
      if (PyCallable_Check(handler.get()(number).ptr())) found.push_back(number);
    }
    return found;
  };
  host().run_signal_handlers = [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals()) throw py::error_already_set();
  };
}

RowRule decode_rule(const py::handle& entry) {
  static const std::map<std::string, RowRule::Kind> kKinds{
      {"elementwise", RowRule::kElementwise},
      {"along a row", RowRule::kAlongRow},
      {"reduction", RowRule::kReduction},
      {"loss", RowRule::kLoss},
      {"loss gradient", RowRule::kLossGradient},
      {"placement", RowRule::kPlacement},
      {"blank", RowRule::kBlank},
      {"product", RowRule::kProduct}};
  const auto [kind, exact] = entry.cast<std::pair<std::string, py::tuple>>();
  return {kKinds.at(kind), exact.contains("cpu"), exact.contains("cuda")};
}

void install(const py::kwargs& given) {
  shield = given["shield"].cast<py::function>().release();
  tensor_type = given["tensor"].cast<py::type>().release();
  set_parameter_type(given["parameter"].ptr());
  connect_host(given);
  connect_signals(given);
  OperatorTable table;
  table.names = given["operators"].cast<decltype(table.names)>();
  table.seconds_per_element = given["seconds"].cast<decltype(table.seconds_per_element)>();
  for (const auto& [name, entry] : given["rows"].cast<py::dict>()) {
    table.rows[name.cast<std::string>()] = decode_rule(entry);
  }
  Session::install(std::move(table));
}

// Calls a function with each engine of the session that manages this thread.
template <class Function>
void for_each_engine(const Function& function) {
  const Session* session = Session::current();
  if (!session) return;
  for (const auto& engine : session->engines()) function(*engine);
}

void note(Note part) {
  for_each_engine([&](Engine& engine) {
    const Engine::Lock lock(engine);
    engine.note(part);
  });
}

// Given `SavedTensor.data`: the very object that plain autograd would hand back, or None.
py::object original(const py::handle& data) {
  const bool ours = PyTuple_CheckExact(data.ptr()) && py::len(data) == 3 &&
                    PyCapsule_IsValid(PyTuple_GET_ITEM(data.ptr(), 0), kHandleCapsule);
  if (!ours || PyTuple_GET_ITEM(data.ptr(), 2) != Py_True) return py::none();
  return py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(data.ptr(), 1));
}

}  // namespace

bool is_tensor(const py::handle& object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()));
}

const at::Tensor& tensor_of(const py::handle& object) {
  if (!is_tensor(object)) throw py::type_error("a tensor is needed");
  return from_python(object.ptr());
}

}  // namespace elbowroom

PYBIND11_MODULE(_engine, module) {  // NOLINT
  using namespace elbowroom;        // NOLINT(google-build-using-namespace)
  bind_addresses(module);
  bind_stores(module);
  bind_blocks(module);
  bind_graphs(module);
  bind_kernels(module);
  bind_managed(module);
  bind_simulator(module);
  py::class_<Remains, std::shared_ptr<Remains>>(module, "Remains", py::module_local())
      .def("is_outdated_by", &Remains::is_outdated_by)
      .def_readwrite("backward", &Remains::backward)
      .def("__contains__", [](const Remains& self, const py::handle& tensor) {
        const c10::TensorImpl& impl = *tensor_of(tensor).unsafeGetTensorImpl();
        return is_dense(impl) && self.contains(*storage_of(impl));
      });
  module.def("install", &install);
  module.def("original", &original);
  module.def("counted_bytes", &counted_bytes);
  module.def("is_managing", [] { return Session::current() != nullptr; });
  module.def("is_flagged", [](const py::handle& tensor) {
    const c10::TensorImpl& impl = *tensor_of(tensor).unsafeGetTensorImpl();
    return is_dense(impl) && flag::is_set(*storage_of(impl));
  });
  module.def("is_deferred",
             [](const py::handle& tensor) { return !!waiting_op(tensor_of(tensor)); });
  module.def("meet_weight", [](const py::handle& tensor) {
    for_each_engine([&](Engine& engine) { engine.meet_weight(tensor_of(tensor)); });
  });
  module.def("read_comparisons", [] {
    for_each_engine([](Engine& engine) {
      const Engine::Lock lock(engine);
      engine.watch.read_comparisons();
    });
  });
  module.def("note_checkpoint", [] { note(kCheckpoint); });
  module.def("note_whole_graph", [] { note(kWholeGraph); });
  module.def("expose", [](const py::iterable& results) {
    for_each_engine([&](Engine& engine) {
      const Engine::Lock lock(engine);
      for (const py::handle result : results) {
        if (!is_tensor(result) || !is_dense(*tensor_of(result).unsafeGetTensorImpl())) continue;
        if (tensor_of(result).device() != engine.device) continue;
        engine.watch.expose(engine.record_of(tensor_of(result)), true);
      }
    });
  });
  module.def("before_write", [](const py::handle& tensor) {
    for_each_engine([&](Engine& engine) { engine.before_write(tensor_of(tensor).storage()); });
  });
}
