#include "torch/device/sharded_gradients.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "torch/device/tensors.h"
#include "torch/device/versions.h"
#include "torch/dispatch/recomputation.h"

namespace systolic::glue {
namespace {

using torch::autograd::variable_list;

// How a marked tensor lies in its storage, and how that is sharded.
struct MarkedLayout {
  views::View view;
  runtime::Mark mark;
};

std::optional<MarkedLayout> marked_layout(const at::TensorBase& tensor) {
  const runtime::Lock lock;
  const runtime::DeviceStorage* storage = storage_of(tensor);
  if (storage == nullptr || storage->mark() == nullptr) return std::nullopt;
  const views::View view = place_of(tensor).view;
  if (view.type.dtype != storage->mark()->type.dtype || !view.covers(storage->bytes())) return std::nullopt;
  return MarkedLayout{view, *storage->mark()};
}

bool is_plain_array(const at::Tensor& tensor) {
  return is_on_device(tensor) && !tensor.is_nested() && (tensor.key_set() & at::kTensorSubclassLike).empty();
}

at::Tensor laid_out(const at::Tensor& gradient, const std::optional<MarkedLayout>& layout) {
  if (!layout || !is_plain_array(gradient) || gradient.sizes() != array_ref(layout->view.type.shape)) return gradient;
  const at::Tensor result = gradient.new_empty_strided(gradient.sizes(), array_ref(layout->view.strides));
  if (!is_plain_array(result)) return gradient;
  {
    const runtime::Lock lock;
    storage_of(result)->set_mark(layout->mark.for_companion(dtype_of(gradient.scalar_type())), {});
  }
  return result.copy_(gradient);
}

// Compiled autograd traces the backward pass without these hooks, and XLA then chooses the gradients' shardings.
struct NativeHook : torch::autograd::FunctionPreHook {
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
};

// The leaf owns it. It looks the Mark up each time, since the leaf's storage may be replaced.
struct LeafHook final : NativeHook {
  explicit LeafHook(c10::TensorImpl* leaf) : leaf(leaf) {}
  variable_list operator()(const variable_list& gradients) override {
    const at::TensorBase tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(leaf));
    return {laid_out(gradients[0], marked_layout(tensor))};
  }
  c10::TensorImpl* leaf;
};

// The node that made a tensor owns it, and may outlive the tensor.
struct ResultHook final : NativeHook {
  ResultHook(size_t index, MarkedLayout layout) : index(index), layout(std::move(layout)) {}
  variable_list operator()(const variable_list& gradients) override {
    variable_list results = gradients;
    results[index] = laid_out(gradients[index], layout);
    return results;
  }
  size_t index;
  MarkedLayout layout;
};

}  // namespace

void shard_leaf_gradient(const at::TensorBase& tensor) {
  const auto is_leaf = [](const at::TensorBase& one) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(one);
    return meta != nullptr && meta->requires_grad_;
  };
  const at::TensorBase& leaf = !is_leaf(tensor) && tensor.is_view() ? tensor._base() : tensor;
  // A backward pass may be going through these very hooks.
  if (!is_leaf(leaf) || is_in_backward_pass()) return;
  auto& hooks = torch::autograd::impl::get_autograd_meta(leaf)->hooks_;
  if (std::ranges::none_of(hooks, [](const auto& one) { return dynamic_cast<LeafHook*>(one.get()) != nullptr; }))
    hooks.push_back(std::make_unique<LeafHook>(leaf.unsafeGetTensorImpl()));
}

void shard_gradient(const at::TensorBase& tensor) {
  if (!tensor.requires_grad()) return;
  const auto& node = tensor.grad_fn();
  if (!node) {
    const runtime::Lock lock;
    return shard_leaf_gradient(tensor);
  }
  const auto index = static_cast<size_t>(tensor.output_nr());
  std::erase_if(node->tensor_pre_hooks(), [&](const auto& one) {
    const auto* earlier = dynamic_cast<const ResultHook*>(one.get());
    return earlier != nullptr && earlier->index == index;
  });
  if (std::optional<MarkedLayout> layout = marked_layout(tensor))
    node->add_tensor_pre_hook(std::make_unique<ResultHook>(index, *std::move(layout)));
}

}  // namespace systolic::glue
