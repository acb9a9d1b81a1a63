#include "torch/dispatch/recomputation.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/graph_task.h>

#include "runtime/lock.h"
#include "runtime/trace_scope.h"
#include "torch/device/errors.h"
#include "torch/device/versions.h"

namespace systolic::glue {
namespace {

namespace autograd = torch::autograd;

// Gradients are enabled inside a backward pass either to recompute, or because of create_graph=True. Autograd does not
// tell which, but the latter keeps its graph, and each of the two kinds of checkpoint leaves a mark of its own.
bool recomputes(const autograd::Node& node) {
  return !autograd::get_current_graph_task_keep_graph() ||
         !at::SavedTensorDefaultHooks::get_tls_state().stack.empty() || node.name() == "CheckpointFunctionBackward";
}

}  // namespace

bool is_in_backward_pass() { return autograd::get_current_graph_task_id() >= 0; }

void cut_before_recomputation(runtime::Device& tpu) {
  if (!c10::GradMode::is_enabled()) return;
  const int pass = autograd::get_current_graph_task_id();
  if (pass < 0 || runtime::TraceScope::current() != nullptr) return;
  const auto node = autograd::get_current_node();
  if (!node) return;
  thread_local std::pair<int, const void*> last_seen;
  const std::pair<int, const void*> now{pass, node.get()};
  if (std::exchange(last_seen, now) == now || !recomputes(*node)) return;
  translating_errors({}, [&] { tpu.flush(cuts::Trigger::recomputation); });
}

}  // namespace systolic::glue
