// How a lowering's parameters are filled from the op's arguments, position by position, and how its results go back.
//
//   Schema                          Parameter
//   Tensor                          Value; Operand if it may be a Python number; Type if only its sizes and dtype
//   matter Tensor(a!), or one that the op updates unasked (running statistics)        Target Scalar Number, or Operand
//   to serve the Tensor overload too int, SymInt, float, bool, str   int64_t, double, bool, std::string_view int[],
//   SymInt[], bool[3]        Dims ScalarType                      DType Generator?                      Random T?
//   std::optional<T> Tensor[], Scalar[], float[]     std::vector<T> anything unwanted               Ignored, or nothing
//   if it comes last
#pragma once

#include <array>
#include <tuple>

#include "ops/support/call.h"

namespace systolic::ops {

struct Ignored {};

// A tensor that the op writes to, other than through its results.
class Target {
 public:
  Target(Call& call, Slot slot) : call_(&call), slot_(slot) {}
  Value value() const;
  Type type() const { return call_->type(slot_); }
  // Converts to the tensor's dtype. The sizes must be the tensor's.
  void assign(Value value) const { call_->assign(slot_, std::move(value), {}); }
  // The same for an op that replaces or adds to only some elements, which PyTorch allows where they share memory.
  void assign_changes(Value value, Combiner how = Combiner::replace) const {
    call_->assign(slot_, std::move(value), how);
  }

 private:
  Call* call_;
  Slot slot_;
};

// The op's generator, or the device's default one.
class Random {
 public:
  Random(Call& call, std::optional<int> argument) : call_(&call), argument_(argument) {}
  // A state for random_bits() that no other draw gets. It is an input of the program, so a new seed compiles nothing.
  Value next_state() const;

 private:
  Call* call_;
  std::optional<int> argument_;
};

// The default generator, for an op whose schema has no Generator. As a parameter it comes last and takes no argument.
struct DefaultRandom : Random {
  explicit DefaultRandom(Call& call) : Random(call, std::nullopt) {}
};

// A result whose strides are not those of the op's Strides rule. `order` runs from the largest stride to the smallest.
// As a parameter, it is a tensor whose order a result is to take.
struct InMemoryOrder {
  Value value;
  Dims order;

  InMemoryOrder holding(Value other) const { return {std::move(other), order}; }
};

namespace detail {

Value tensor_at(Call& call, Slot slot);

template <class T>
struct Tag {};

inline Value fetch(Tag<Value>, Call& call, Slot slot) { return tensor_at(call, slot); }
inline InMemoryOrder fetch(Tag<InMemoryOrder>, Call& call, Slot slot) {
  return {tensor_at(call, slot), call.memory_order(slot)};
}
inline Operand fetch(Tag<Operand>, Call& call, Slot slot) { return call.operand(slot); }
inline Type fetch(Tag<Type>, Call& call, Slot slot) { return call.type(slot); }
inline Target fetch(Tag<Target>, Call& call, Slot slot) { return {call, slot}; }
inline Number fetch(Tag<Number>, Call& call, Slot slot) { return call.number(slot); }
inline int64_t fetch(Tag<int64_t>, Call& call, Slot slot) { return call.number(slot).integer(); }
inline double fetch(Tag<double>, Call& call, Slot slot) { return call.number(slot).real(); }
inline bool fetch(Tag<bool>, Call& call, Slot slot) { return !call.number(slot).equals(0); }
inline Dims fetch(Tag<Dims>, Call& call, Slot slot) { return call.integers(slot.argument); }
inline std::string_view fetch(Tag<std::string_view>, Call& call, Slot slot) { return call.string(slot.argument); }
inline DType fetch(Tag<DType>, Call& call, Slot slot) { return call.dtype(slot.argument); }
inline Random fetch(Tag<Random>, Call& call, Slot slot) { return {call, slot.argument}; }
inline DefaultRandom fetch(Tag<DefaultRandom>, Call& call, Slot) { return DefaultRandom(call); }
inline Ignored fetch(Tag<Ignored>, Call&, Slot) { return {}; }

template <class T>
std::optional<T> fetch(Tag<std::optional<T>>, Call& call, Slot slot) {
  if (call.is_none(slot)) return std::nullopt;
  return fetch(Tag<T>{}, call, slot);
}

template <class T>
std::vector<T> fetch(Tag<std::vector<T>>, Call& call, Slot slot) {
  const int length = call.length(slot.argument);
  std::vector<T> items;
  items.reserve(length);
  for (int item = 0; item < length; ++item) items.push_back(fetch(Tag<T>{}, call, {slot.argument, item}));
  return items;
}

inline void give(Call& call, const Value& result) { call.give(result, {}); }
inline void give(Call& call, const InMemoryOrder& result) { call.give(result.value, result.order); }
inline void give(Call& call, const Number& result) { call.give(result); }

template <class T>
void give(Call& call, const std::vector<T>& list) {
  call.begin_list(list.size());
  for (const T& item : list) give(call, item);
}

// A std::pair, std::array or std::tuple stands for several results.
template <class Several>
  requires requires { std::tuple_size<Several>::value; }
void give(Call& call, const Several& results) {
  std::apply([&](const auto&... result) { (give(call, result), ...); }, results);
}

}  // namespace detail
}  // namespace systolic::ops
