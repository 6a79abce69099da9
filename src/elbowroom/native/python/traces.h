// Traces and plans as plain tuples. planning/simulator.py has the other side.
#pragma once

#include "pool/trace.h"
#include "python/callbacks.h"

namespace elbowroom {

py::tuple encode(const Trace& trace);
Plan decode_plan(const py::handle& plan);
Speed decode_speed(const py::handle& speed);

}  // namespace elbowroom
