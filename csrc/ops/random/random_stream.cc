#include "ops/random/random_stream.h"

#include "ir/elementwise.h"

namespace systolic::ops {
namespace {

thread_local RandomStream* innermost = nullptr;

}  // namespace

RandomStream::RandomStream(Value seed, Value offset)
    : seed_(std::move(seed)), first_offset_(std::move(offset)), outer_(std::exchange(innermost, this)) {}

RandomStream::~RandomStream() { innermost = outer_; }

RandomStream* RandomStream::current() { return innermost; }

Value RandomStream::offset() const { return draws_ == 0 ? first_offset_ : first_offset_ + draws_ * kOffsetPerDraw; }

}  // namespace systolic::ops
