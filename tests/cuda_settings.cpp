// The engine's record of the settings of CUDA's libraries, which needs no card to be used.
#include "torch/ambient.cpp"
#include "torch/layouts.cpp"

// Calls `then` under the settings that were in force when `first` returned, after `between`.
extern "C" void replay(void (*first)(), void (*between)(), void (*then)()) {
  first();
  const elbowroom::Ambient recorded(c10::kCUDA, /*library=*/true);
  between();
  const elbowroom::Ambient::InForce in_force(recorded);
  then();
}
