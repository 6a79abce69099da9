// Blocks, their ceilings and their sessions. torch/blocks.py has the other side.
#include "python/traces.h"
#include "torch/session.h"

namespace elbowroom {
namespace {

template <class T>
using Shared = std::shared_ptr<T>;

template <class T, class... Bases>
py::class_<T, Bases..., Shared<T>> shared_class(py::module_& module, const char* name) {
  return {module, name, py::module_local()};
}

py::list encode_kept(const std::vector<Kept>& kept) {
  py::list rows;
  for (const Kept& one : kept) {
    rows.append(py::make_tuple(one.nbytes, one.what, static_cast<int>(one.reason), one.place,
                               reinterpret_cast<uintptr_t>(one.address), one.is_passing));
  }
  return rows;
}

py::tuple encode_breach(const Breach& breach) {
  return py::make_tuple(static_cast<int>(breach.kind), breach.level, breach.nbytes, breach.ceiling);
}

template <class Record>
py::bytes encode_records(const Record* first, size_t count) {
  return {reinterpret_cast<const char*>(first), count * sizeof(Record)};
}

// The fields of `StepLog` in planning/drawing.py.
py::tuple encode_log(const EventLog& log) {
  const StepLog& step = log.shown();
  py::list phases, tallies;
  for (const PhaseLog& phase : step.phases) {
    phases.append(py::make_tuple(static_cast<int>(phase.name), phase.count, phase.replays,
                                 encode_records(phase.readings.data(), phase.readings.size()),
                                 encode_records(phase.placements.data(), phase.placements.size())));
  }
  for (const auto& [place, tally] : step.tallies) {
    tallies.append(py::make_tuple(place, tally.saved_bytes, tally.evictions, tally.evicted_bytes,
                                  tally.recomputed_ops, tally.recompute_seconds));
  }
  py::object fullest = py::none();
  if (step.fullest) {
    fullest = py::make_tuple(encode_records(&step.fullest->first, 1),
                             encode_records(&step.fullest->second, 1));
  }
  const bool whole = step.trace && step.backwards == 1 && !log.entangled;
  return py::make_tuple(phases, step.weights, step.gradients, step.evicts, encode_kept(step.kept),
                        tallies, whole ? py::object(encode(*step.trace)) : py::none(),
                        step.overhead, log.floor - step.untraced, log.steps, step.manages, fullest);
}

void bind_ceilings(py::module_& module) {
  shared_class<Gauge>(module, "Gauge")
      .def_property_readonly("level", &Gauge::level)
      .def_readonly("high", &Gauge::high)
      .def_readonly("surprise", &Gauge::surprise);
  shared_class<Ceiling>(module, "Ceiling")
      .def(py::init<Shared<Gauge>, Bytes>(), py::arg().none(false), py::arg())
      .def_readonly("gauge", &Ceiling::gauge)
      .def_readonly("size", &Ceiling::size)
      .def_readonly("peak", &Ceiling::peak)
      .def_readwrite("spare", &Ceiling::spare)
      .def_readwrite("evicts", &Ceiling::evicts)
      .def("on_admit", [](Ceiling& self,
                          const py::object& then) { self.on_admit = callback<void, Bytes>(then); })
      .def_property_readonly("refusal", [](const Ceiling& self) {
        return self.refusal ? py::object(encode_breach(*self.refusal)) : py::none();
      });
  shared_class<Capacity, Ceiling>(module, "Capacity")
      .def(py::init([](Shared<Gauge> gauge, const py::function& read) {
        return std::make_shared<Capacity>(std::move(gauge), callback<Bytes>(read));
      }));
  shared_class<Threshold, Ceiling>(module, "Threshold")
      .def(py::init([](Shared<Gauge> gauge, Bytes size, const py::function& warn) {
        return std::make_shared<Threshold>(std::move(gauge), size, callback<void>(warn));
      }))
      .def("move", &Threshold::move);
  shared_class<Ratchet, Ceiling>(module, "Ratchet")
      .def(py::init<Shared<Gauge>, std::vector<Shared<Ceiling>>>())
      .def_readonly("levels", &Ratchet::levels)
      .def_readonly("highs", &Ratchet::highs);
}

// Callbacks return their errors, so that no frame of theirs is in the traceback.
[[noreturn]] void throw_python(const py::object& error) {
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

void connect(Block& block, const py::function& refuse, const py::object& move,
             const py::function& on_close) {
  block.on_close = [held = Held(on_close)] {
    const py::gil_scoped_acquire gil;
    if (const py::object error = call_python(held.get()); !error.is_none()) throw_python(error);
  };
  block.refuse = [held = Held(refuse)](const Breach& breach, const std::vector<Kept>& kept,
                                       const Remedies& remedies) {
    const py::gil_scoped_acquire gil;
    throw_python(call_python(
        held.get(), encode_breach(breach), encode_kept(kept),
        py::make_tuple(remedies.movable, remedies.pinned, remedies.avoidable, remedies.making)));
  };
  if (const auto to = callback<void, std::string>(move)) {
    block.move = [to](c10::Device device) { to(device.str()); };
  }
}

// Runs a function of an open block under its engine's lock.
template <class Function>
auto locked(const Block& block, const Function& function) {
  const Shared<Engine> engine = block.engine;
  std::optional<Engine::Lock> lock;
  if (engine) lock.emplace(*engine);
  return function();
}

void bind_block(py::module_& module) {
  shared_class<Plans>(module, "Plans").def(py::init([](const py::function& planner) {
    return std::make_shared<Plans>([held = Held(planner)](Trace trace) {
      const py::gil_scoped_acquire gil;
      return decode_plan(call_python(held.get(), std::move(trace)));
    });
  }));
  shared_class<Block>(module, "Block")
      .def("connect", &connect)
      .def("process",
           [](const Block& self, const py::object& trim, bool watchful) {
             if (!self.engine) throw py::value_error("the block is closed");
             return locked(self, [&] {
               return self.engine->allocations->process(callback<void>(trim), watchful);
             });
           })
      .def("reconfigure",
           [](const Block& self) {
             if (const Shared<Engine> engine = self.engine) engine->reconfigure();
           })
      .def_readwrite("ceilings", &Block::ceilings)
      .def_readwrite("plans", &Block::plans)
      .def_readwrite("store", &Block::store)
      .def_readwrite("min_size", &Block::min_size)
      .def_readwrite("enforced", &Block::enforced)
      .def_readwrite("exact", &Block::exact)
      .def_readonly("row_ops", &Block::row_ops)
      .def_readonly("reordered", &Block::reordered)
      .def_readwrite("detail", &Block::detail)
      .def_readwrite("surprise", &Block::surprise)
      .def_readwrite("wants_remains", &Block::wants_remains)
      .def_readonly("remains", &Block::remains)
      .def_readonly("tensors", &Block::tensors)
      .def_readonly("is_open", &Block::is_open)
      .def_readonly("failed", &Block::failed)
      .def_readonly("ran_backward", &Block::ran_backward)
      .def_readonly("training", &Block::training)
      .def_property_readonly(
          "in_step",
          [](const Block& self) { return self.engine && self.engine->journal.in_step(); })
      .def_readonly("notes", &Block::notes)
      .def_readonly("evictions", &Block::evictions)
      .def_readonly("recomputed_ops", &Block::recomputed_ops)
      .def_readonly("planned_steps", &Block::planned_steps)
      .def_readonly("packed_bytes", &Block::packed_bytes)
      .def_readonly("offloaded_bytes", &Block::offloaded_bytes)
      .def_property_readonly("cost", [](const Block& self) { return self.work.cost; })
      .def_property_readonly("recompute_cost",
                             [](const Block& self) { return self.work.recompute_cost; })
      .def_property_readonly("expected_gradients",
                             [](const Block& self) { return self.levels.expected_gradients; })
      .def_property_readonly("working_bytes", [](const Block& self) { return self.levels.working; })
      .def_property_readonly("largest_weight",
                             [](const Block& self) { return self.levels.largest_weight; })
      .def_property_readonly("is_refused", [](const Block& self) { return !!self.log.refused; })
      .def("kept_bytes",
           [](const Block& self) {
             py::dict found;
             for (const auto& [reason, nbytes] : locked(self, [&] { return self.kept_bytes; })) {
               found[py::int_(static_cast<int>(reason))] = nbytes;
             }
             return found;
           })
      .def("log",
           [](const Block& self) { return locked(self, [&] { return encode_log(self.log); }); });
}

// What an optimizer's step asks of the open blocks on one device.
class Room {
 public:
  explicit Room(const Block& block) : engine_(block.engine), tensors_(block.tensors) {
    if (!engine_) throw py::value_error("the block is closed");
  }

  bool spares(Bytes nbytes) { return Entered(*this).pool.accounts.spares(nbytes); }
  bool make(Bytes nbytes, bool last_try) { return Entered(*this).pool.make_room(nbytes, last_try); }
  // Returns whether it was on.
  bool finish(bool on, const py::object& uncap) {
    const Entered entered(*this);
    engine_->uncap = on ? callback<void>(uncap) : nullptr;
    return std::exchange(entered.pool.finishing, on);
  }
  // The block's tensor bytes, and the most that they have been since the last call.
  std::pair<Bytes, Bytes> levels() {
    const Entered entered(*this);
    return {tensors_->level(), std::exchange(tensors_->top, tensors_->level())};
  }

 private:
  struct Entered {
    explicit Entered(Room& room) : lock(*room.engine_), pool(room.engine_->pool) {
      room.engine_->advance();
      room.tensors_->poll();
    }
    Engine::Lock lock;
    Pool& pool;
  };

  Shared<Engine> engine_;
  Shared<Gauge> tensors_;
};

}  // namespace

void bind_blocks(py::module_& module) {
  bind_ceilings(module);
  bind_block(module);
  shared_class<Room>(module, "Room")
      .def(py::init<const Block&>())
      .def("spares", &Room::spares)
      .def("make", &Room::make)
      .def("finish", &Room::finish)
      .def("levels", &Room::levels);
  shared_class<Session>(module, "Session")
      .def(py::init([] { return Session::own(); }))
      .def("make_block",
           [](Session& self, const std::string& device, const std::array<double, 5>& speeds,
              bool cards) {
             return self.make_block(c10::Device(device),
                                    {speeds[0], speeds[1], speeds[2], speeds[3], speeds[4]}, cards);
           })
      .def("open", &Session::open)
      .def("close", &Session::close)
      .def("replace", &Session::replace)
      .def("abandon", &Session::abandon);
  // As `__exit__`. Ctrl-C cannot come before a function that is not Python's has begun.
  module.def("leave", [](uintptr_t owner, const py::handle& kind, const py::args&) {
    const Shared<Session>& session = Session::own();
    if (const Shared<Block> block = session->latest_of(owner))
      session->close(block, !kind.is_none());
  });
}

}  // namespace elbowroom
