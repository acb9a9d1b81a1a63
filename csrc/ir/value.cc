#include "ir/value.h"

#include <atomic>

#include "base/hash.h"
#include "ir/number.h"

namespace systolic {
namespace {

std::atomic<uint64_t> serial_count = 1;

uint64_t own_hash(const Node& node) {
  return mix(static_cast<uint64_t>(node.op) << 8, static_cast<uint64_t>(node.type.dtype));
}

// Drops the node's inputs, and collects those that nothing else holds.
template <class Stack>
void release_inputs(Node& node, Stack& orphans) {
  if (node.op == Op::result) node.inputs[0]->extras->results[node.attributes[0]] = nullptr;
  for (Node* input : node.inputs) {
    if (--input->references == 0) orphans.push_back(input);
  }
  node.inputs.clear();
}

// A loop, because a chain of nodes can be longer than the stack is deep.
void destroy(SmallVector<Node*, 16>& orphans) {
  Builder& builder = Builder::current();
  while (!orphans.empty()) {
    Node* node = orphans.back();
    orphans.pop_back();
    release_inputs(*node, orphans);
    builder.free(node);
  }
}

Value new_node(Op op, Type&& type, std::span<const Value> inputs, Dims&& attributes) {
  Builder& builder = Builder::current();
  Value value(builder.allocate());
  Node& node = *value.node();
  node.op = op;
  if (builder.origin != nullptr) node.origin = *builder.origin;
  node.serial = serial_count.fetch_add(1, std::memory_order_relaxed);
  node.type = std::move(type);
  node.attributes = std::move(attributes);
  node.ancestry_hash = own_hash(node);
  for (const Value& input : inputs) {
    node.inputs.push_back(input.node());
    ++input.node()->references;
    node.ancestry_hash = mix(node.ancestry_hash, input.node()->ancestry_hash);
    node.oldest_check = std::min(node.oldest_check, input.node()->oldest_check);
    if (const uint16_t mesh = input.node()->mesh; mesh != 0) [[unlikely]] {
      check(node.mesh == 0 || node.mesh == mesh,
            "the tensors are sharded over two different meshes; move one with mark_sharding(clear_sharding(x), ...)");
      node.mesh = mesh;
    }
  }
  if (op == Op::constraint) {
    check(node.mesh == 0 || node.mesh == node.attributes[0],
          "the tensor is sharded over another mesh already; call clear_sharding() on it first");
    node.mesh = node.attributes[0];
  }
  return value;
}

bool is_empty(const Type& type) {
  bool empty = false;
  for (const int64_t size : type.shape) {
    check(size >= 0, "a tensor cannot have the negative size ", size, ", as in ", type.shape);
    empty |= size == 0;
  }
  return empty;
}

// XLA's ops disagree on what they allow of empty arrays, so none is ever computed.
Value empty_array(Type type) {
  const Value zero = constant(0, type.dtype);
  return new_node(Op::broadcast, std::move(type), {&zero, 1}, {});
}

}  // namespace

Value::~Value() {
  if (node_ == nullptr || --node_->references > 0) return;
  SmallVector<Node*, 16> orphans{node_};
  destroy(orphans);
}

void Value::fail_undefined() { fail(ErrorKind::runtime, "expected a tensor but got None or an undefined tensor"); }

int64_t Value::size(int64_t axis) const {
  check_index(rank() > 0, "dimension ", axis, " was asked of a tensor that has no dimensions");
  return shape()[wrap_axis(axis, rank())];
}

Value make_node(Op op, Type type, std::span<const Value> inputs, Dims attributes) {
  if (is_empty(type) && op != Op::parameter) return empty_array(std::move(type));
  return new_node(op, std::move(type), inputs, std::move(attributes));
}

Value make_node(Op op, Type type, const Value& input, Dims attributes) {
  return make_node(op, std::move(type), {&input, 1}, std::move(attributes));
}

Values make_nodes(Op op, const std::vector<Type>& types, std::span<const Value> inputs, const Dims& attributes,
                  std::vector<std::shared_ptr<const Program>> functions) {
  const Value all = new_node(op, {}, inputs, with_result_types(types, attributes));
  all.node()->extras = std::make_unique<NodeExtras>(NodeExtras{std::move(functions), std::vector<Node*>(types.size())});
  Values results;
  results.reserve(types.size());
  for (int64_t i = 0; i < std::ssize(types); ++i) {
    Node* result = results.emplace_back(make_node(Op::result, types[i], all, {i})).node();
    if (result->op != Op::result) continue;
    result->ancestry_hash = mix(result->ancestry_hash, i);
    all.node()->extras->results[i] = result;
  }
  return results;
}

Value buffer_value(Type type, std::shared_ptr<const Array> array) {
  Value value = new_node(Op::buffer, std::move(type), {}, {});
  value.node()->array = std::move(array);
  return value;
}

void become_buffer(Node& node, std::shared_ptr<const Array> array) {
  SmallVector<Node*, 16> orphans;
  release_inputs(node, orphans);
  node.op = Op::buffer;
  node.ancestry_hash = own_hash(node);
  node.is_conditional_write = false;
  node.oldest_check = UINT64_MAX;
  node.attributes.clear();
  node.array = std::move(array);
  destroy(orphans);
  node.checks = nullptr;
}

uint64_t next_serial() { return serial_count.load(std::memory_order_relaxed); }

int64_t wrap_axis(int64_t axis, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  check_index(-rank <= axis && axis < rank, "Dimension out of range (expected to be in range of [", -rank, ", ",
              rank - 1, "], but got ", axis, ")");
  return axis < 0 ? axis + rank : axis;
}

}  // namespace systolic
