// Running one operator under a budget: guard what it reads and overwrites, and write its recipe.
#pragma once

#include "torch/engine.h"

namespace elbowroom {

void record_call(Engine& engine, Call& call);

}  // namespace elbowroom
