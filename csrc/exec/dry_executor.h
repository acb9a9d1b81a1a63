// A dry run records and cuts programs as usual, but computes only small values. The rest become placeholders, which
// take no memory and read as zeros.
//
// What steers a script (masks, positions, counters) is small and owes nothing to the weights, so it is exact. A float
// that depends on a placeholder is one too. An integer or bool that depends on one is computed as if that were zeros,
// so that generate()'s `is_end_token | is_too_long` still turns true.
#pragma once

#include "exec/executable_cache.h"

namespace systolic::exec {

class DryExecutor final : public ForwardingExecutor {
 public:
  // The small programs that it does run are kept in `executables`.
  DryExecutor(std::shared_ptr<Executor> inner, ExecutableCache& executables, std::shared_ptr<const Options> options)
      : ForwardingExecutor(std::move(inner)), executables_(executables), options_(std::move(options)) {}

  Target target() const override;
  Executable compile(const std::shared_ptr<const Program>& program, const Options& options) override {
    // Only the compiler knows how a partitioned program's results are sharded.
    return program->placement() ? inner()->compile(program, options) : Executable{program, nullptr, "dry run"};
  }
  // It may have to compile the small part.
  bool launch_waits(const Executable&) const override { return true; }
  pjrt::Launch launch(const Executable& executable, const pjrt::Device& device, Inputs inputs,
                      std::span<const Type* const> output_types) override;
  bool can_allocate(int64_t) override { return true; }
  bool keeps(const Type& type) const override;
  std::shared_ptr<pjrt::Buffer> upload(const pjrt::Device& device, const Type& type, const void* data) override;
  void download(const pjrt::Buffer& buffer, void* destination) override;

 private:
  ExecutableCache& executables_;
  std::shared_ptr<const Options> options_;
};

}  // namespace systolic::exec
