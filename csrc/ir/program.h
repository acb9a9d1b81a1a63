#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/sharding.h"
#include "ir/graph.h"

namespace systolic {

// One node of a Program. The spans point into the Program.
struct Instruction {
  // Every input of the program is an Op::parameter, numbered in order of appearance.
  Op op;
  Type type;
  // Positions of earlier instructions.
  std::span<const int64_t> inputs;
  std::span<const int64_t> attributes;
  std::span<const std::shared_ptr<const Program>> functions;
  OriginRef origin;
  // The type's shape, among the Program's words.
  std::span<const int64_t> sizes;

  // The attributes, as the primitive's struct in attributes.h.
  template <class Attributes>
  Attributes as() const {
    return unpack<Attributes>(op, attributes);
  }
  std::vector<Type> result_types() const {
    return has_many_results(op) ? unpack_result_types(attributes) : std::vector{type};
  }
};

// An output that may be written over an input's buffer.
struct Alias {
  int64_t input;
  int64_t output;
  friend bool operator==(const Alias&, const Alias&) = default;
};

// A graph written out as integers, with no data in it. It is at once the cache's key and what the printer reads, so
// nothing can reach the compiler that the key leaves out. A const one is safe to share between threads.
class Program {
 public:
  Program(const Graph& graph, std::span<Node* const> outputs, std::vector<Alias> aliases = {});

  std::vector<Instruction> instructions() const;
  size_t size() const { return size_; }
  // The instructions' positions in the order in which their ops were recorded, inputs first. It is no part of the
  // identity. The dataflow alone does not say where one layer's ops end.
  std::vector<int64_t> recorded_order() const;
  // The instructions as they are stored, and their functions in order.
  std::span<const int64_t> words() const { return words_; }
  std::span<const std::shared_ptr<const Program>> functions() const { return functions_; }
  std::vector<Type> input_types() const;
  // Positions of instructions.
  const std::vector<int64_t>& outputs() const { return outputs_; }
  const std::vector<Alias>& aliases() const { return aliases_; }
  void set_aliases(std::vector<Alias> aliases) { aliases_ = std::move(aliases); }
  // Nothing for a program that runs on one device. That ignores its constraints.
  const std::optional<Placement>& placement() const { return placement_; }
  void set_placement(std::optional<Placement> placement) { placement_ = std::move(placement); }
  size_t input_count() const { return input_count_; }
  // Whether it, or a function that it calls, needs other devices to run it too.
  bool has_collective() const { return has_collective_; }

  uint64_t hash() const;
  // Equal for programs with the same primitives and wiring, whatever their sizes and attributes.
  uint64_t wiring_hash() const { return wiring_hash_; }
  bool operator==(const Program& other) const;

 private:
  std::vector<int64_t> words_;
  std::vector<std::shared_ptr<const Program>> functions_;
  std::vector<int64_t> outputs_;
  std::vector<Alias> aliases_;
  std::optional<Placement> placement_;
  // By instruction, up to the last that has one.
  std::vector<OriginRef> origins_;
  // By instruction.
  std::vector<uint64_t> serials_;
  size_t size_;
  size_t input_count_;
  // Of all but the aliases and the placement.
  uint64_t hash_ = 0;
  uint64_t wiring_hash_ = 0;
  bool has_collective_ = false;
};

// A traced body. The program's inputs are the declared parameters followed by `captures`: the Values from outside
// that the body used, host numbers among them.
struct Function {
  std::shared_ptr<const Program> program;
  Values captures;
  std::vector<Type> result_types;
};

using Body = std::function<Values(const Values&)>;

Function trace(const std::vector<Type>& parameter_types, const Body& body);

// Tracing in two steps, for a body that is not a C++ function.
class Tracer {
 public:
  explicit Tracer(const std::vector<Type>& parameter_types);
  const Values& parameters() const { return parameters_; }
  Function finish(const Values& results) const;

 private:
  uint64_t first_serial_;
  Values parameters_;
};

std::vector<Node*> nodes_of(const Values& values);
std::vector<Type> types_of(const Values& values);

}  // namespace systolic
