// A function of tensors as one node of pending work.
//
// The function runs once, through the ordinary lowerings, on stand-ins whose storages hold parameters. What it did to
// them is kept as a Program: the storages that it made, the views of them that it returned, the arguments that it
// overwrote, its checks and its random draws. A later call repeats all of that by recording a single `call`.
#pragma once

#include "ir/program.h"
#include "torch/graph/graph_tensors.h"

namespace systolic::glue {

class TracedGraph {
 public:
  // `arguments` are on that device, or are 0-dim tensors on the CPU. They are only looked at.
  TracedGraph(runtime::Device& tpu, const Tensors& arguments, const TensorFunction& function, size_t op_count);

  // Appends what two arguments must share for a trace with one to serve the other. Offsets and values are no part.
  static void describe(const at::TensorBase& argument, std::vector<int64_t>& signature);

  // The results that are views of an argument whose stand-in was laid out differently. If there are any, the trace
  // cannot be called.
  const std::vector<size_t>& misplaced_views() const { return misplaced_views_; }

  Tensors call(const Tensors& arguments) const;

 private:
  struct Scope;
  // What one input of the program receives.
  struct Source {
    enum Kind : uint8_t { kArgument, kSeed, kOffset, kUploaded } kind;
    size_t index;
  };
  struct NewStorage {
    size_t bytes;
    // Which of the program's results it holds, unless nothing was written.
    std::optional<size_t> result;
  };
  struct Result {
    Geometry geometry;
    bool is_view_of_argument;
    // An argument's position, or a NewStorage's.
    size_t storage;
  };
  struct Overwrite {
    size_t argument;
    size_t result;
    // Which of the program's inputs the argument is, if the function reads it.
    std::optional<size_t> input = std::nullopt;
  };

  // How the array that a check looks at follows from the program's inputs, so that the host can try to decide it.
  struct CheckedValues {
    // Null if that takes more than a few ops.
    std::shared_ptr<const Program> program;
    std::vector<size_t> inputs;
  };

  void find_checked_values(const Scope& scope, const Values& captures);
  // Raises for one that fails. Returns for each check whether it has passed.
  std::vector<bool> check_on_host(const Values& inputs) const;
  void place_results(const Tensors& arguments, const Tensors& stand_ins, const Tensors& results, Values& outputs);
  void find_sources(const Scope& scope, const Values& captures);
  Values gather_inputs(const Tensors& arguments) const;
  // Records the call. Its writes are conditional if it has checks for the device, or follows some.
  Values call_function(Values inputs, bool has_checks) const;

  runtime::Device& tpu_;
  size_t op_count_;
  // It has no captures. Its last results belong to `checks_`.
  Function function_;
  // The same with conditional writes, once that has been needed. The Lock guards it.
  mutable std::optional<Function> conditional_function_;
  std::vector<Source> sources_;
  // Each argument's axes in the order in which the program takes them, which is their order in memory.
  std::vector<Dims> axis_orders_;
  std::vector<runtime::Computed> uploaded_;
  uint64_t draws_ = 0;
  std::vector<NewStorage> storages_;
  std::vector<Result> results_;
  std::vector<Overwrite> overwrites_;
  CheckSpecs checks_;
  // One for each of those.
  std::vector<CheckedValues> checked_values_;
  std::vector<size_t> misplaced_views_;
};

struct ExportedFunction {
  // `main` takes the weights, `constants`, and the other arguments. It gives the results and the `overwritten`
  // arguments.
  std::string stablehlo;
  Tensors constants;
  std::vector<size_t> overwritten;
};

// Checks on data are left out, since nothing would read them. The arguments may be on any device, and start with the
// weights.
ExportedFunction export_function(runtime::Device& tpu, const Tensors& arguments, size_t weight_count,
                                 const TensorFunction& function);

}  // namespace systolic::glue
