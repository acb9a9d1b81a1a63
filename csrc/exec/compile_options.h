// What a program becomes, and is compiled with, whether to run or to be priced.
#pragma once

#include "exec/executor.h"
#include "stablehlo/interface.h"

namespace systolic::exec {

// The program as the compiler gets it.
std::shared_ptr<const Program> tuned_for(const Program& program, Platform platform, const Options& options);

pjrt::CompileOptions compile_options(const Program& tuned, Platform platform, const pjrt::Options& flags);
pjrt::CompileOptions tpu_compile_options(const ModuleInterface& module, const pjrt::Options& flags);

}  // namespace systolic::exec
