#include "pjrt/named_values.h"

#include <pjrt_c_api.h>

#include "base/error.h"

namespace systolic::pjrt {
namespace {

PJRT_NamedValue named_value(const std::string& name, const OptionValue& value) {
  PJRT_NamedValue named{
      .struct_size = PJRT_NamedValue_STRUCT_SIZE, .name = name.data(), .name_size = name.size(), .value_size = 1};
  if (const auto* flag = std::get_if<bool>(&value)) {
    named.type = PJRT_NamedValue_kBool;
    named.bool_value = *flag;
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    named.type = PJRT_NamedValue_kInt64;
    named.int64_value = *integer;
  } else if (const auto* real = std::get_if<double>(&value)) {
    named.type = PJRT_NamedValue_kFloat;
    named.float_value = static_cast<float>(*real);
  } else {
    named.type = PJRT_NamedValue_kString;
    named.string_value = std::get<std::string>(value).data();
    named.value_size = std::get<std::string>(value).size();
  }
  return named;
}

Attribute attribute(const PJRT_NamedValue& named) {
  switch (named.type) {
    case PJRT_NamedValue_kBool: return named.bool_value;
    case PJRT_NamedValue_kInt64: return named.int64_value;
    case PJRT_NamedValue_kFloat: return double{named.float_value};
    case PJRT_NamedValue_kString: return std::string(named.string_value, named.value_size);
    case PJRT_NamedValue_kInt64List:
      return std::vector(named.int64_array_value, named.int64_array_value + named.value_size);
  }
  fail(ErrorKind::runtime, "the PJRT plugin gives ", std::string_view(named.name, named.name_size), " the type ",
       static_cast<int>(named.type), ", which this version cannot read; install the plugin that torch-systolic pins");
}

}  // namespace

std::vector<PJRT_NamedValue> to_named_values(const Options& options) {
  std::vector<PJRT_NamedValue> named;
  for (const auto& [name, value] : options) named.push_back(named_value(name, value));
  return named;
}

Attributes to_attributes(const PJRT_NamedValue* values, size_t count) {
  Attributes attributes;
  for (const PJRT_NamedValue& named : std::span(values, count)) {
    attributes.emplace(std::string(named.name, named.name_size), attribute(named));
  }
  return attributes;
}

}  // namespace systolic::pjrt
