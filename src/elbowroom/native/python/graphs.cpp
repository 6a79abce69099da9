// The graph of the backward that this thread is running, for planning/backward.py.
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/graph_task.h>

#include "python/callbacks.h"
#include "torch/internals.h"

namespace elbowroom {
namespace {

using torch::autograd::Node;

// Of each gradient that the node is given. -1 where that is not known.
std::vector<int64_t> input_bytes(const Node& node, c10::Device device) {
  std::vector<int64_t> sizes;
  for (uint32_t index = 0; index < node.num_inputs(); ++index) {
    const auto& input = node.input_metadata(index);
    int64_t& nbytes = sizes.emplace_back(0);
    if (input.was_default_constructed() || input.device() != device) continue;
    nbytes = -1;
    if (input.is_nested_tensor() || input.layout() != c10::kStrided) continue;
    nbytes = static_cast<int64_t>(input.dtype().itemsize());
    for (const c10::SymInt& size : input.shape_as_dim_vector()) {
      nbytes *= size.maybe_as_int().value_or(1);
    }
  }
  return sizes;
}

bool is_custom(const Node& node) {
  const std::string_view type = typeid(node).name();
  return type.find("PyNode") != type.npos || type.find("CppNode") != type.npos;
}

bool gives_sparse(const Node& node) {
  namespace nodes = torch::autograd::generated;
  const auto* one = dynamic_cast<const nodes::EmbeddingBackward0*>(&node);
  const auto* bag = dynamic_cast<const nodes::EmbeddingBagBackward0*>(&node);
  return (one && one->sparse) || (bag && bag->sparse);
}

// `autograd.grad` runs only the nodes that lead to its inputs.
bool is_wanted(Node* node) {
  const auto& wanted = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = wanted.find(node);
  return wanted.empty() || (found != wanted.end() && found->second.should_execute());
}

// The nodes in the order in which they run, and the place of the one that is running.
py::object running_graph(const std::string& device) {
  const auto* all = torch::autograd::get_current_graph_task_nodes_in_graph();
  const auto running = torch::autograd::get_current_node();
  if (!all || !running) return py::none();
  std::vector<Node*> nodes(all->begin(), all->end());
  std::erase_if(nodes, [&](Node* node) { return node == running.get() || !is_wanted(node); });
  nodes.push_back(running.get());
  std::ranges::sort(nodes, std::greater(), [](const Node* node) { return node->sequence_nr(); });
  std::unordered_map<const Node*, size_t> places;
  for (const Node* node : nodes) places.emplace(node, places.size());
  py::list rows;
  for (const Node* node : nodes) {
    std::vector<std::pair<size_t, uint32_t>> edges;
    for (const auto& edge : node->next_edges()) {
      const auto next = places.find(edge.function.get());
      if (next != places.end() && !gives_sparse(*node))
        edges.emplace_back(next->second, edge.input_nr);
    }
    const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
    rows.append(py::make_tuple(
        node->name(), is_custom(*node), input_bytes(*node, c10::Device(device)), edges,
        py::reinterpret_steal<py::object>(to_python(leaf ? leaf->variable : at::Tensor()))));
  }
  return py::make_tuple(rows, places.at(running.get()));
}

}  // namespace

void bind_graphs(py::module_& module) { module.def("running_graph", &running_graph); }

}  // namespace elbowroom
