#pragma once

#include <mutex>
#include <set>

#include "base/range_check.h"
#include "pjrt/client.h"

namespace systolic::runtime {

// What a check says when it fails.
struct CheckSpec {
  std::string op;
  RangeCheck range;
  // Whether it is computed in 32 bits.
  bool is_narrow;

  // The largest offset above `range.low` that passes.
  uint64_t room() const { return static_cast<uint64_t>(range.high) - static_cast<uint64_t>(range.low); }
};

// Some of one launch's checks, as bits. The checks past the last bit share it.
using CheckMask = uint64_t;
inline constexpr size_t kCheckBits = 48;
inline CheckMask check_bit(size_t index) { return CheckMask{1} << std::min(index, kCheckBits - 1); }

// How one launch ends: whether the device failed, and what its checks found. Safe to use from any thread, once begun.
class Outcome {
 public:
  Outcome(std::vector<std::shared_ptr<const CheckSpec>> checks, int64_t working_bytes)
      : checks_(std::move(checks)), working_bytes_(working_bytes) {}
  // `check_results` holds each check's worst offset. Either may be null.
  void begin(std::shared_ptr<pjrt::Event> done, std::shared_ptr<pjrt::Buffer> check_results);

  int64_t working_bytes() const { return working_bytes_; }
  bool is_ready() const { return !done_ || done_->is_ready(); }
  bool is_settled() const { return is_settled_; }
  // Waits for the launch, and learns how it ended.
  void settle();

  // Both need it to be settled.
  const std::optional<Error>& launch_failure() const { return launch_failure_; }
  std::optional<Error> check_failure(CheckMask among) const;

  // Notes that this thread has been told of the failure, and says whether that is news to it.
  bool tell_this_thread();
  bool was_told() const;

 private:
  const std::vector<std::shared_ptr<const CheckSpec>> checks_;
  const int64_t working_bytes_;
  std::shared_ptr<pjrt::Event> done_;
  std::shared_ptr<pjrt::Buffer> check_results_;

  mutable std::mutex mutex_;
  std::atomic<bool> is_settled_ = false;
  std::optional<Error> launch_failure_;
  std::vector<uint64_t> worst_offsets_;
  std::set<uint64_t> told_threads_;
};

// The checks that a value depends on. It is spoiled if one of them fails.
struct Taint {
  std::shared_ptr<Outcome> outcome;
  CheckMask checks;
  // Whether every read raises. A weight or other state that kept its old contents raises once in a thread, so that
  // nobody saves it unawares and a loop can go on.
  bool is_lasting = true;
};
using Taints = std::vector<Taint>;

}  // namespace systolic::runtime
