// A primitive's attributes as one flat list of integers, so that a program can be hashed and compared without knowing
// any primitive. They are packed from a plain struct (see attributes.h), field by field, and unpacked into it again.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "base/type.h"
#include "ir/op.h"

namespace systolic {
namespace packing {

struct AnyField {
  template <class Field>
  operator Field() const;  // NOLINT(google-explicit-constructor)
};

template <class Struct, class... Fields>
consteval size_t field_count() {
  if constexpr (requires { Struct{Fields{}..., AnyField{}}; }) {
    return field_count<Struct, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

// References to the fields of an aggregate.
template <class Struct>
auto fields_of(Struct& whole) {
  constexpr size_t kCount = field_count<std::remove_const_t<Struct>>();
  if constexpr (kCount == 1) {
    auto& [a] = whole;
    return std::tie(a);
  } else if constexpr (kCount == 2) {
    auto& [a, b] = whole;
    return std::tie(a, b);
  } else if constexpr (kCount == 3) {
    auto& [a, b, c] = whole;
    return std::tie(a, b, c);
  } else if constexpr (kCount == 4) {
    auto& [a, b, c, d] = whole;
    return std::tie(a, b, c, d);
  } else if constexpr (kCount == 5) {
    auto& [a, b, c, d, e] = whole;
    return std::tie(a, b, c, d, e);
  } else {
    auto& [a, b, c, d, e, f] = whole;
    return std::tie(a, b, c, d, e, f);
  }
}

// A list is its length and then its items, but a list of numbers that ends the words needs no length.
template <class Field>
void write(Dims& out, const Field& field, bool is_last) {
  if constexpr (std::is_scalar_v<Field>) {
    out.push_back(static_cast<int64_t>(field));
  } else if constexpr (std::is_aggregate_v<Field>) {
    size_t left = field_count<Field>();
    std::apply([&](const auto&... inner) { (write(out, inner, --left == 0 && is_last), ...); }, fields_of(field));
  } else {
    if (!is_last || !std::is_scalar_v<std::decay_t<decltype(field[0])>>) out.push_back(std::ssize(field));
    for (const auto& item : field) write(out, item, false);
  }
}

template <class Field>
void read(std::span<const int64_t>& words, Field& field, bool is_last) {
  if constexpr (std::is_scalar_v<Field>) {
    field = static_cast<Field>(words.front());
    words = words.subspan(1);
  } else if constexpr (std::is_aggregate_v<Field>) {
    size_t left = field_count<Field>();
    std::apply([&](auto&... inner) { (read(words, inner, --left == 0 && is_last), ...); }, fields_of(field));
  } else {
    size_t count = words.size();
    if (!is_last || !std::is_scalar_v<std::decay_t<decltype(field[0])>>) read(words, count, false);
    field.resize(count, {});
    for (auto& item : field) read(words, item, false);
  }
}

}  // namespace packing

template <class Attributes>
Dims pack(const Attributes& attributes) {
  Dims words;
  packing::write(words, attributes, true);
  return words;
}

// A primitive with several results has their types in front of its own attributes.
Dims with_result_types(const std::vector<Type>& types, const Dims& attributes);
std::vector<Type> unpack_result_types(std::span<const int64_t> words);
std::span<const int64_t> without_result_types(Op op, std::span<const int64_t> words);

template <class Attributes>
Attributes unpack(Op op, std::span<const int64_t> words) {
  Attributes attributes{};
  words = without_result_types(op, words);
  packing::read(words, attributes, true);
  return attributes;
}

}  // namespace systolic
