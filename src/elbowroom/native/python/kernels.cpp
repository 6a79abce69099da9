// What the code that Inductor has generated calls, once torch/compiled.py has rewritten it.
#include "torch/kernels.h"

#include "python/callbacks.h"
#include "torch/deferred.h"
#include "torch/session.h"

namespace elbowroom {
namespace {

py::object python_tensor(const at::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(to_python(tensor));
}

class Kernel {
 public:
  // `roles` has a letter for each argument: 'r' is only read, 'w' is written, and '-' is no tensor.
  Kernel(py::function plain, std::string roles, bool repeats, double seconds_per_element)
      : plain_(std::move(plain)),
        roles_(std::move(roles)),
        repeats_(repeats),
        seconds_per_element_(seconds_per_element) {}

  void operator()(const py::args& args, const py::kwargs& kwargs) const {
    std::vector<at::Tensor> reads, writes;
    py::list others;
    for (size_t index = 0; index < args.size(); ++index) {
      const char role = index < roles_.size() ? roles_[index] : '-';
      if (is_tensor(args[index]) == (role == '-')) {  // it is not the kernel that it seemed
        plain_(*args, **kwargs);
        return;
      }
      if (role != '-') (role == 'r' ? reads : writes).push_back(tensor_of(args[index]));
      others.append(role == '-' ? py::object(args[index]) : py::none());
    }
    auto kernel = c10::make_intrusive<Launch>();
    kernel->seconds_per_element = seconds_per_element_;
    kernel->run = [held = Held(py::make_tuple(plain_, others, kwargs)), roles = roles_](
                      at::TensorList read, at::TensorList written) {
      const py::gil_scoped_acquire gil;
      const auto parts = py::reinterpret_borrow<py::tuple>(held.get());
      const py::list all = parts[1].attr("copy")();
      const at::Tensor *next_read = read.begin(), *next_written = written.begin();
      for (size_t index = 0; index < std::min(roles.size(), all.size()); ++index) {
        if (roles[index] == '-') continue;
        all[index] = python_tensor(*(roles[index] == 'r' ? next_read : next_written)++);
      }
      call_python(parts[0], *all, **parts[2]);
    };
    launch(std::move(kernel), repeats_, reads, writes);
  }

 private:
  py::function plain_;
  std::string roles_;
  bool repeats_;
  double seconds_per_element_;
};

py::object stand_in(const py::object& given) {
  Session* session = Session::current();
  if (!session || !is_tensor(given)) return given;
  const at::Tensor& tensor = tensor_of(given);
  const std::shared_ptr<Engine> engine = session->engine_for(tensor.device());
  const at::Tensor made = engine ? save_behind(*engine, tensor) : at::Tensor();
  return made.defined() ? python_tensor(made) : given;
}

}  // namespace

void bind_kernels(py::module_& module) {
  py::class_<Kernel>(module, "Kernel", py::module_local())
      .def(py::init<py::function, std::string, bool, double>())
      .def("__call__", &Kernel::operator())
      .def("run", &Kernel::operator());
  module.def("is_heard", &is_heard);
  module.def("declare_blank", [](const py::object& tensor) {
    declare_blank(tensor_of(tensor));
    return tensor;
  });
  module.def("stand_in", &stand_in);
  module.def("is_stand_in", [](const py::handle& one) { return is_stand_in(tensor_of(one)); });
  module.def("make_whole", [](const py::handle& one) {
    make_whole(*tensor_of(one).unsafeGetTensorImpl(), nullptr);
  });
}

}  // namespace elbowroom
