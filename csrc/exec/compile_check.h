#pragma once

#include "exec/executor.h"
#include "pjrt/topology.h"

namespace systolic::exec {

// TORCH_TPU_COMPILE_FOR: every program must compile for some TPUs too, wherever it runs.
class CompileCheck final : public ForwardingExecutor {
 public:
  // Each with its name.
  using Topologies = std::vector<std::pair<std::string, std::shared_ptr<const pjrt::Topology>>>;

  CompileCheck(std::shared_ptr<Executor> inner, Topologies topologies)
      : ForwardingExecutor(std::move(inner)), topologies_(std::move(topologies)) {}

  Executable compile(const std::shared_ptr<const Program>& program, const Options& options) override;

 private:
  Topologies topologies_;
};

}  // namespace systolic::exec
