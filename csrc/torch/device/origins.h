// Finds the user's line, and the named scope, of the op that is being recorded.
#pragma once

#include <optional>

#include <atomic>
#include <string_view>

#include "ir/origin.h"
#include "runtime/lock.h"

namespace systolic::glue {

// The Lock, for recording one op: the nodes that are made meanwhile get the op's origin.
class OpLock {
 public:
  // Whether anybody wants origins. Until then this costs no more than the Lock.
  static inline std::atomic<bool> finds_origins = false;

  explicit OpLock(std::string_view op) : origin_(finds_origins.load(std::memory_order_relaxed) ? find(op) : nullptr) {
    if (origin_) scope_.emplace().enter(origin_);
  }

  operator const runtime::Lock&() const { return lock_; }  // NOLINT(google-explicit-constructor)

 private:
  static OriginRef find(std::string_view op);

  // First, since finding it may take the GIL.
  OriginRef origin_;
  runtime::Lock lock_;
  std::optional<OriginScope> scope_;
};

}  // namespace systolic::glue
