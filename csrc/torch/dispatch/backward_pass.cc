#include "torch/dispatch/backward_pass.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "runtime/step_safety.h"
#include "runtime/trace_scope.h"
#include "torch/device/errors.h"
#include "torch/device/tensors.h"

namespace systolic::glue {
namespace {

using Devices = std::vector<runtime::Device*>;

// Autograd owns it, so it also ends with a pass that raises.
thread_local std::weak_ptr<Devices> devices_in_pass;
thread_local runtime::Device* latest_training_device = nullptr;
// Never destroyed: it holds a Python function.
LeafObserver* leaf_observer = nullptr;

void tell_of_leaves(runtime::Device& tpu) {
  uint64_t step = 0;
  {
    const runtime::Lock lock;
    step = tpu.pending().safety().step_in_doubt();
  }
  if (step == 0 || leaf_observer == nullptr) return;
  std::vector<Leaf> leaves;
  for (torch::autograd::Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node);
    if (leaf != nullptr && is_on_device(leaf->variable.grad())) leaves.push_back({leaf->variable, false});
  }
  bool has_open_checks = false;
  {
    const runtime::Lock lock;
    const runtime::StepSafety& safety = tpu.pending().safety();
    has_open_checks = safety.has_open_checks();
    for (auto& [tensor, has_new_gradient] : leaves) {
      const at::Tensor& gradient = tensor.unsafeGetTensorImpl()->grad();
      const runtime::DeviceStorage* storage = storage_of(gradient);
      has_new_gradient = storage != nullptr && safety.is_new_gradient(*storage);
    }
  }
  (*leaf_observer)(step, has_open_checks, leaves);
}

void end_backward_pass(const Devices& devices) {
  devices_in_pass.reset();
  for (runtime::Device* tpu : devices) {
    tell_of_leaves(*tpu);
    translating_errors({}, [&] {
      {
        const runtime::Lock lock;
        tpu->pending().end_backward(lock);
      }
      tpu->runtime().events.deliver();
    });
  }
}

}  // namespace

void watch_backward_pass(runtime::Device& tpu) {
  if (runtime::TraceScope::current() != nullptr) return;
  std::shared_ptr<Devices> devices = devices_in_pass.lock();
  if (!devices) {
    devices_in_pass = devices = std::make_shared<Devices>();
    torch::autograd::Engine::get_default_engine().queue_callback([devices] { end_backward_pass(*devices); });
  }
  if (std::ranges::find(*devices, &tpu) == devices->end()) devices->push_back(&tpu);
  note_training(tpu);
}

runtime::Device* training_device() { return latest_training_device; }

void note_training(runtime::Device& tpu) { latest_training_device = &tpu; }

void set_leaf_observer(LeafObserver observer) { leaf_observer = new LeafObserver(std::move(observer)); }

}  // namespace systolic::glue
