// What a lowering may ask of the world around the op that is being recorded.
#pragma once

#include "ops/support/call.h"

namespace systolic::ops {

// Makes `call` the one that the functions below serve.
class CallScope {
 public:
  explicit CallScope(Call& call);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope();

 private:
  Call* outer_;
};

// What every dot and convolution must carry.
Precision matmul_precision();
// torch.get_default_dtype().
DType default_float();

// Indices into a dimension of `size` elements as int32 (int64 only where that is needed), with negative ones counted
// from the end if those are allowed. One that is out of range raises IndexError, as check_later() does.
enum class Negatives : uint8_t { refuse, wrap };
Value checked_indices(const Value& indices, int64_t size, Negatives negatives = Negatives::refuse);

// Raises `message` in the same way unless every element of `holds` is true.
void require(const Value& holds, ErrorKind kind, std::string message);
// The general form of both. It raises at once if the host knows the values, and otherwise when the device has them.
void check_later(const Value& values, RangeCheck check);

// Runs pending work and fetches integers. Only for a result whose size depends on data.
std::vector<int64_t> read_integers(const Value& values);
int64_t read_integer(const Value& value);

// Hands this one call to the counted CPU fallback, for arguments that XLA cannot serve.
struct Declined {};
[[noreturn]] inline void decline() { throw Declined{}; }

}  // namespace systolic::ops
