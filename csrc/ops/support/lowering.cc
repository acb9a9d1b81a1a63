#include "ops/support/lowering.h"

#include "base/words.h"

namespace systolic::ops {
namespace {

// Never destroyed: the dispatcher holds on to these until the process ends.
std::vector<Registration>& registry() {
  static auto* all = new std::vector<Registration>;
  return *all;
}

}  // namespace

const std::vector<Registration>& registrations() { return registry(); }

void Lowering::add(std::string_view names, const std::function<void(Call&)>& run, Strides strides, Checks checks,
                   size_t arity) {
  const Registration whole{std::string(names), run, strides, checks, arity};
  if (whole.is_own()) return registry().push_back(whole);
  for (const std::string_view name : words_of(names))
    registry().push_back({std::string(name), run, strides, checks, arity});
}

}  // namespace systolic::ops
