#include "exec/compile_check.h"

#include "exec/compile_options.h"
#include "stablehlo/printer.h"

namespace systolic::exec {

Executable CompileCheck::compile(const std::shared_ptr<const Program>& program, const Options& options) {
  Executable executable = inner()->compile(program, options);
  const auto tuned = tuned_for(*program, Platform::tpu, options);
  const std::string stablehlo = to_stablehlo(*tuned);
  const std::string serialized = compile_options(*tuned, Platform::tpu, options.flags).serialize();
  for (const auto& [name, topology] : topologies_) {
    try {
      topology->compile(stablehlo, serialized);
    } catch (const Error& error) {
      fail(error.kind(), "the compiler for TPU ", name, " refuses a program: ", error.what());
    }
  }
  return executable;
}

}  // namespace systolic::exec
