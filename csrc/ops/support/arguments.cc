#include "ops/support/arguments.h"

#include "ir/structure.h"
#include "ops/random/random_stream.h"

namespace systolic::ops {

Value detail::tensor_at(Call& call, Slot slot) {
  const Operand operand = call.operand(slot);
  if (!operand.is_number()) return operand.value();
  return operand.to(call.type(slot).dtype);
}

Value Target::value() const { return detail::tensor_at(*call_, slot_); }

Value Random::next_state() const {
  // The offset is the counter's high half, so each draw has 2**64 blocks to itself whatever its size.
  const auto state = [](const Value& seed, const Value& offset) {
    return stack({seed, constant(0, DType::u64), offset}, 0);
  };
  if (RandomStream* stream = RandomStream::current()) {
    check(!argument_ || call_->is_none({*argument_}), "a traced function can draw only from the default generator");
    const Value drawn = state(stream->seed(), stream->offset());
    stream->advance();
    return drawn;
  }
  const RandomKey key = call_->draw_key(argument_);
  const Value seed = input(key.seed, DType::u64);
  return state(seed, input(key.offset, DType::u64));
}

}  // namespace systolic::ops
