// The graph of pending work.
//
// A Value is a counted handle to an immutable array: a device buffer, or a primitive applied to other Values. When
// a program has computed a node, the node turns into a buffer and lets go of its inputs.
//
// Nothing here is thread-safe, the counts included. The runtime's lock guards the Values that tensors hold.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/type.h"
#include "ir/builder.h"
#include "ir/packing.h"

namespace systolic {

// What the runtime keeps on a node: a computed value's data, and the checks that guard a pending one.
struct Array;
struct NodeChecks;
class Program;
struct Node;

// What only primitives with regions or several results carry.
struct NodeExtras {
  std::vector<std::shared_ptr<const Program>> functions;
  // The `result` nodes that still exist. They own this node, not the other way round.
  std::vector<Node*> results;
};

struct Node {
  uint32_t references = 0;
  Op op = Op::constant;
  // Whether it keeps its target's contents unless some checks pass. See runtime/conditional_writes.h.
  bool is_conditional_write = false;
  // The number of the mesh of any sharded array that leads here, or 0.
  uint16_t mesh = 0;
  // Scratch space of the latest walk (see graph.h).
  uint32_t position = 0;
  uint32_t uses = 0;
  uint64_t walk = 0;
  // Unique, and larger for later nodes.
  uint64_t serial = 0;
  // A hash of the primitives and dtypes that lead here, blind to sizes.
  uint64_t ancestry_hash = 0;
  // The serial of the oldest pending check that it depends on, if there is one.
  uint64_t oldest_check = UINT64_MAX;
  Type type;
  SmallVector<Node*, 3> inputs;
  Dims attributes;
  // Where the op was recorded. Not part of a program's identity.
  OriginRef origin;
  std::shared_ptr<const Array> array;
  std::shared_ptr<const NodeChecks> checks;
  std::unique_ptr<NodeExtras> extras;
};

class Value {
 public:
  // An undefined Value stands for an undefined tensor. Asking anything else of it raises.
  Value() = default;
  explicit Value(Node* node) : node_(node) { ++node_->references; }
  Value(const Value& other) : node_(other.node_) {
    if (node_ != nullptr) ++node_->references;
  }
  Value(Value&& other) noexcept : node_(std::exchange(other.node_, nullptr)) {}
  Value& operator=(Value other) noexcept {
    std::swap(node_, other.node_);
    return *this;
  }
  ~Value();

  bool defined() const { return node_ != nullptr; }
  Node* node() const {
    if (node_ == nullptr) [[unlikely]]
      fail_undefined();
    return node_;
  }
  Op op() const { return node()->op; }
  Value input(size_t i) const { return Value(node()->inputs[i]); }
  // The node's attributes, as its primitive's struct in attributes.h.
  template <class Attributes>
  Attributes as() const {
    return unpack<Attributes>(op(), node()->attributes);
  }
  bool is_computed() const { return op() == Op::buffer; }

  const Type& type() const { return node()->type; }
  DType dtype() const { return type().dtype; }
  const Dims& shape() const { return type().shape; }
  int64_t rank() const { return type().rank(); }
  int64_t numel() const { return type().numel(); }
  // A negative axis counts from the end; one out of range raises IndexError.
  int64_t size(int64_t axis) const;

  // Converts as Tensor.to does: nonzero is true, and a complex number loses its imaginary part.
  Value to(DType dtype) const;

 private:
  [[noreturn]] static void fail_undefined();

  Node* node_ = nullptr;
};

using Values = std::vector<Value>;

// The one way to make a node. It checks nothing: primitives do that. A result with no elements becomes a constant.
Value make_node(Op op, Type type, std::span<const Value> inputs = {}, Dims attributes = {});
Value make_node(Op op, Type type, const Value& input, Dims attributes = {});

// A primitive with several results, or with regions. The results' types are put in front of `attributes`.
Values make_nodes(Op op, const std::vector<Type>& types, std::span<const Value> inputs, const Dims& attributes = {},
                  std::vector<std::shared_ptr<const Program>> functions = {});

Value buffer_value(Type type, std::shared_ptr<const Array> array);

// Turns a computed node into its buffer, which frees whatever only it needed.
void become_buffer(Node& node, std::shared_ptr<const Array> array);

// The serial that the next node will get.
uint64_t next_serial();

// Counts a negative axis from the end, raising IndexError as PyTorch does. As there, a scalar has axis 0.
int64_t wrap_axis(int64_t axis, int64_t rank);

inline void append_text(std::string& out, const Value& value) { append_text(out, value.type()); }

}  // namespace systolic
