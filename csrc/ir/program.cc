#include "ir/program.h"

#include <algorithm>
#include <numeric>

#include "base/hash.h"

namespace systolic {
namespace {

constexpr size_t kNodesAhead = 8;

// An instruction is two header words, then its sizes, inputs and attributes.
int64_t first_word(Op op, DType dtype, size_t functions, size_t inputs) {
  return static_cast<int64_t>(static_cast<size_t>(op) | static_cast<size_t>(dtype) << 8 | functions << 16 |
                              inputs << 32);
}

int64_t second_word(size_t rank, size_t attributes) { return static_cast<int64_t>(rank | attributes << 32); }

}  // namespace

Program::Program(const Graph& graph, std::span<Node* const> outputs, std::vector<Alias> aliases)
    : aliases_(std::move(aliases)), size_(graph.nodes().size()), input_count_(graph.inputs().size()) {
  words_.reserve(size_ * 8);
  serials_.reserve(size_);
  // Sizes and attributes get a cheap sum of their own, which the processor computes beside the wiring's hash.
  uint64_t details = 0;
  const auto add_details = [&](const Dims& words) {
    for (const int64_t word : words) {
      words_.push_back(word);
      details = details * 0x100000001b3ULL + word;
    }
  };
  for (const Node* node : graph.nodes()) {
    if (node->position + kNodesAhead < size_) prefetch(*graph.nodes()[node->position + kNodesAhead]);
    if (node->origin) {
      origins_.resize(node->position);
      origins_.push_back(node->origin);
    }
    const bool is_input = graph.is_input(*node);
    serials_.push_back(is_input ? 0 : node->serial + 1);
    const size_t functions = !is_input && node->extras ? node->extras->functions.size() : 0;
    const int64_t header = is_input ? first_word(Op::parameter, node->type.dtype, 0, 0)
                                    : first_word(node->op, node->type.dtype, functions, node->inputs.size());
    words_.push_back(header);
    words_.push_back(second_word(node->type.shape.size(), is_input ? 0 : node->attributes.size()));
    add_details(node->type.shape);
    uint64_t wiring = header;
    if (!is_input) {
      for (const Node* input : node->inputs) {
        words_.push_back(input->position);
        wiring = wiring * 0x100000001b3ULL + input->position;
      }
      add_details(node->attributes);
      has_collective_ |= node->op == Op::collective;
    }
    for (size_t i = 0; i < functions; ++i) {
      functions_.push_back(node->extras->functions[i]);
      details = mix(details, functions_.back()->hash());
      wiring = mix(wiring, functions_.back()->wiring_hash());
      has_collective_ |= functions_.back()->has_collective();
    }
    wiring_hash_ = mix(wiring_hash_, wiring);
  }
  outputs_.reserve(outputs.size());
  for (const Node* output : outputs) outputs_.push_back(output->position);
  hash_ = mix(mix(wiring_hash_, details), outputs_);
}

uint64_t Program::hash() const {
  uint64_t sum = 0;
  for (const Alias& alias : aliases_) sum = sum * 0x100000001b3ULL + ((alias.input + 1) << 32 | alias.output);
  for (size_t i = 0; placement_ && i < input_count_; ++i) {
    for (const auto& [dimension, axis] : placement_->inputs[i].splits) sum = mix(sum, i << 16 | dimension << 8 | axis);
  }
  return mix(hash_, sum);
}

std::vector<int64_t> Program::recorded_order() const {
  std::vector<int64_t> order(size_);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t position) { return serials_[position]; });
  return order;
}

std::vector<Type> Program::input_types() const {
  std::vector<Type> types;
  for (const Instruction& instruction : instructions()) {
    if (instruction.op == Op::parameter) types.push_back(instruction.type);
  }
  return types;
}

std::vector<Instruction> Program::instructions() const {
  std::vector<Instruction> result;
  result.reserve(size());
  std::span<const int64_t> words = words_;
  std::span<const std::shared_ptr<const Program>> functions = functions_;
  const auto take = [](auto& items, int64_t count) {
    const auto taken = items.first(count);
    items = items.subspan(count);
    return taken;
  };
  for (size_t i = 0; i < size_; ++i) {
    const auto header = take(words, 2);
    const auto sizes = take(words, header[1] & 0xffffffff);
    result.push_back({
        .op = static_cast<Op>(header[0] & 0xff),
        .type = {static_cast<DType>(header[0] >> 8 & 0xff), sizes},
        .inputs = take(words, header[0] >> 32),
        .attributes = take(words, header[1] >> 32),
        .functions = take(functions, header[0] >> 16 & 0xffff),
        .origin = i < origins_.size() ? origins_[i] : nullptr,
        .sizes = sizes,
    });
  }
  return result;
}

bool Program::operator==(const Program& other) const {
  const auto same = [](const auto& a, const auto& b) { return a == b || *a == *b; };
  return hash_ == other.hash_ && words_ == other.words_ && outputs_ == other.outputs_ && aliases_ == other.aliases_ &&
         placement_ == other.placement_ &&
         std::equal(functions_.begin(), functions_.end(), other.functions_.begin(), other.functions_.end(), same);
}

Tracer::Tracer(const std::vector<Type>& parameter_types) : first_serial_(next_serial()) {
  for (const Type& type : parameter_types) parameters_.push_back(make_node(Op::parameter, type));
}

Function Tracer::finish(const Values& results) const {
  const std::vector<Node*> outputs = nodes_of(results);
  const Graph graph(outputs, nodes_of(parameters_), first_serial_);
  Function function{std::make_shared<const Program>(graph, outputs), {}, types_of(results)};
  for (Node* input : std::span(graph.inputs()).subspan(parameters_.size())) function.captures.emplace_back(input);
  return function;
}

Function trace(const std::vector<Type>& parameter_types, const Body& body) {
  const Tracer tracer(parameter_types);
  return tracer.finish(body(tracer.parameters()));
}

std::vector<Node*> nodes_of(const Values& values) {
  std::vector<Node*> nodes;
  nodes.reserve(values.size());
  for (const Value& value : values) nodes.push_back(value.node());
  return nodes;
}

std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  types.reserve(values.size());
  for (const Value& value : values) types.push_back(value.type());
  return types;
}

}  // namespace systolic
