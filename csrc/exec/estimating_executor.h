#pragma once

#include <mutex>
#include <unordered_map>

#include "estimate/estimate.h"
#include "exec/executor.h"

namespace systolic::exec {

// Runs programs as the Executor behind it does, and estimates what each would cost a TPU. It does so at a program's
// first launch, since the masks and lengths that it is given then decide how long its loops are.
class EstimatingExecutor final : public ForwardingExecutor {
 public:
  EstimatingExecutor(std::shared_ptr<Executor> inner, Options options)
      : ForwardingExecutor(std::move(inner)), options_(std::move(options)) {}

  Target target() const override;
  bool launch_waits(const Executable&) const override { return true; }
  pjrt::Launch launch(const Executable& executable, const pjrt::Device& device, Inputs inputs,
                      std::span<const Type* const> output_types) override;

  // Null if it has not been launched.
  std::shared_ptr<const estimate::Estimate> estimate_for(const Program& program) const;

 private:
  estimate::Estimate estimate(const Executable& executable, const Inputs& inputs);

  const Options options_;
  mutable std::mutex mutex_;
  // By the program's hash.
  std::unordered_map<uint64_t, std::shared_ptr<const estimate::Estimate>> estimates_;
};

}  // namespace systolic::exec
