// What each operator does besides computing its result, from its schema and from the table in
// torch/operators.py; and the registration that brings every call to the recorder.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace elbowroom {

// From torch/rows.py.
struct RowRule {
  enum Kind : uint8_t {
    kNone,
    kElementwise,
    kAlongRow,
    kReduction,
    kLoss,
    kLossGradient,
    kPlacement,
    kBlank,
    kProduct,
  };

  Kind kind = kNone;
  bool exact_on_cpu = false, exact_on_cuda = false;
};

struct OperatorTable {
  std::unordered_map<std::string, RowRule> rows;                           // by name and overload
  std::unordered_map<std::string, std::unordered_set<std::string>> names;  // by kind
  std::unordered_map<std::string, double> seconds_per_element;             // on a CPU
};

struct Traits {
  enum Arithmetic : uint8_t { kNone, kMatmul, kConvolution, kAttention, kRecurrent };
  struct TensorArgument {
    int index;
    bool list, optional_items;
    bool written;
    bool statistic;  // written in training, and no result depends on it
  };

  explicit Traits(const c10::OperatorHandle& handle);

  c10::OperatorHandle op;
  std::string name;  // without "aten::", the overload, or the underscore of an in-place variant
  size_t argument_count = 0;
  std::vector<TensorArgument> tensors;
  // Indices of arguments, or -1.
  int generator = -1, dropout = -1, training = -1, transposed = -1, storage = -1;
  int state = -1;  // of its own random numbers: read and written only if it draws
  int weight = -1, query = -1, left = -1;

  bool opaque = false;        // never replayed, and may have written to any of its tensors
  bool asynchronous = false;  // may go on using them after it has returned
  bool writes = false, returns_new = false, resizes = false, has_out = false;
  bool random = false, repeats_on_cpu = true, repeats_on_cuda = true;
  bool calls_library = true, safe_on_flagged = false;
  bool reads_shape = false;  // of its first argument, and not the data
  bool fills = false;        // its first argument, without reading it
  bool blanks = false;       // and leaves it undefined
  bool launches = false;     // a compiled kernel, which is its first argument
  bool makes_masks = false, scales = false, draws_masks = false;
  bool backward = false, gathers = false;
  Arithmetic arithmetic = kNone;
  double seconds_per_element = 0;
  RowRule rows;
};

// The operator that returns what an in-place one writes.
const Traits& plain_variant(const Traits& in_place);

using Handler = void (*)(const Traits&, c10::DispatchKeySet, torch::jit::Stack&);

// From now on, while the key is on, `handler` gets every operator that is no view. It is given the
// keys to go on with. Throws if something else uses the key.
void intercept_operators(OperatorTable table, Handler handler);
// Takes up the operators that have been defined since.
void intercept_new_operators();

}  // namespace elbowroom
