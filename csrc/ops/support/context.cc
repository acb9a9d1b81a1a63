#include "ops/support/context.h"

#include <limits>

#include "ir/elementwise.h"

namespace systolic::ops {
namespace {

thread_local Call* current_call = nullptr;

Call& call() {
  check(current_call != nullptr, "a lowering was run outside an op");
  return *current_call;
}

}  // namespace

CallScope::CallScope(Call& call) : outer_(std::exchange(current_call, &call)) {}

CallScope::~CallScope() { current_call = outer_; }

Precision matmul_precision() { return call().matmul_precision(); }

DType default_float() { return call().default_float(); }

Value checked_indices(const Value& indices, int64_t size, Negatives negatives) {
  check_index(is_integer(indices.dtype()), "indices must be integers but are ", indices.dtype());
  check_index(size > 0 || indices.numel() == 0, "index is out of bounds for a dimension with size 0");
  const bool wraps = negatives == Negatives::wrap;
  check_later(indices, {.low = wraps ? -size : 0,
                        .high = size - 1,
                        .kind = ErrorKind::index,
                        .before = "index ",
                        .after = text(" is out of bounds for a dimension with size ", size),
                        .names_value = true});
  const Value narrow = indices.to(size <= std::numeric_limits<int32_t>::max() ? DType::s32 : DType::s64);
  return wraps ? where(narrow < 0, narrow + size, narrow) : narrow;
}

void require(const Value& holds, ErrorKind kind, std::string message) {
  check_later(holds.to(DType::pred).to(DType::s32),
              {.low = 1, .high = 1, .kind = kind, .before = std::move(message), .after = "", .names_value = false});
}

void check_later(const Value& values, RangeCheck check) {
  if (values.numel() > 0) call().check_later(values, std::move(check));
}

std::vector<int64_t> read_integers(const Value& values) { return call().read_integers(values); }

int64_t read_integer(const Value& value) { return read_integers(value).at(0); }

}  // namespace systolic::ops
