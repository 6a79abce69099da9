// Managed weights and state. torch/managed.py has the other side.
#include "python/callbacks.h"
#include "torch/managed_use.h"
#include "torch/signals.h"

namespace elbowroom {
namespace {

const c10::StorageImpl* storage_in(const py::handle& tensor) {
  return storage_of(*tensor_of(tensor).unsafeGetTensorImpl());
}

class Use {
 public:
  explicit Use(const py::iterable& tensors) {
    for (const py::handle tensor : tensors) use_->add(storage_in(tensor));
  }

  ManagedUse& open() {
    if (!use_) throw py::value_error("it is closed");
    return *use_;
  }
  void close() { use_ = nullptr; }

 private:
  std::unique_ptr<ManagedUse> use_ = std::make_unique<ManagedUse>();
};

struct SignalGuard {
  std::optional<HeldSignals> held;
};

}  // namespace

void bind_managed(py::module_& module) {
  py::class_<Manager, std::shared_ptr<Manager>>(module, "Manager", py::module_local())
      .def(py::init([](const py::function& store_for, Bytes min_size) {
        return std::make_shared<Manager>(callback<std::shared_ptr<Store>, std::string>(store_for),
                                         min_size);
      }))
      .def("manage",
           [](const std::shared_ptr<Manager>& self, const py::iterable& tensors, bool are_state) {
             for (const py::handle tensor : tensors) {
               manage(self, *tensor_of(tensor).unsafeGetTensorImpl(),
                      are_state ? Managed::kState : Managed::kWeight);
             }
           });
  py::class_<Use>(module, "Use", py::module_local())
      .def(py::init<const py::iterable&>())
      .def("bring", [](Use& self) { self.open().bring(false); })
      .def("bring_ahead", [](Use& self) { self.open().bring_ahead(); })
      .def("send", [](Use& self) { self.open().send(); })
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](Use& self, const py::args&) { self.close(); });
  py::class_<SignalGuard>(module, "HeldSignals", py::module_local())
      .def(py::init())
      .def("__enter__", [](SignalGuard& self) { self.held.emplace(); })
      .def("__exit__", [](SignalGuard& self, const py::args&) { self.held.reset(); });
  module.attr("LEAST_MANAGED") = kLeastManaged;
  module.def("any_managed", &Managed::any);
  module.def("is_managed",
             [](const py::handle& tensor) { return !!Managed::find(storage_in(tensor)); });
  module.def("is_away", [](const py::handle& tensor) {
    const std::shared_ptr<Managed> managed = Managed::find(storage_in(tensor));
    return managed && managed->place != Managed::kHere;
  });
}

}  // namespace elbowroom
