#include "ir/packing.h"

namespace systolic {

Dims with_result_types(const std::vector<Type>& types, const Dims& attributes) {
  Dims words;
  packing::write(words, types, false);
  words.append(attributes);
  return words;
}

std::vector<Type> unpack_result_types(std::span<const int64_t> words) {
  std::vector<Type> types;
  packing::read(words, types, false);
  return types;
}

std::span<const int64_t> without_result_types(Op op, std::span<const int64_t> words) {
  if (!has_many_results(op)) return words;
  std::vector<Type> types;
  packing::read(words, types, false);
  return words;
}

}  // namespace systolic
