// Tells scaled_dot_product_attention when to use the attention op of ops/nn/attention.cc. Every other call takes
// PyTorch's path of matmuls and a softmax, which also runs on the device.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/grad_mode.h>
#include <ATen/native/transformers/attention.h>

#include "torch/device/versions.h"
#include "torch/kernels/kernels.h"

namespace systolic::glue {
namespace {

// A script that asks sdpa_kernel() for any fused kernel gets ours.
bool fused_kernels_enabled() {
  const at::Context& context = at::globalContext();
  return context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP();
}

// The op has no batching rule, forward derivative or second derivative.
bool is_transformed(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.key_set().has_any(kWrappers) || tensor._fw_grad(/*level=*/0).defined();
}

// Sizes are symbolic under torch.compile.
bool sizes_fit(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, bool grouped_heads) {
  const int64_t rank = query.dim();
  if (rank < kLeastAttentionRank || rank > 4 || key.dim() != rank || value.dim() != rank) return false;
  if (rank == 4 && (query.sym_size(0) != key.sym_size(0) || key.sym_size(0) != value.sym_size(0))) return false;
  if (key.sym_size(-3) != value.sym_size(-3) || key.sym_size(-3) == 0) return false;
  return grouped_heads ? query.sym_size(-3) % key.sym_size(-3) == 0 : query.sym_size(-3) == key.sym_size(-3);
}

// A mask's gradient is as large as all the scores, so tiles would save nothing.
bool mask_fits(const at::Tensor& mask, const at::Tensor& query) {
  return mask.dim() <= query.dim() && !is_transformed(mask) && !(mask.requires_grad() && at::GradMode::is_enabled());
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double /*dropout_p*/, bool /*is_causal*/,
                         std::optional<double> /*scale*/, bool enable_gqa) {
  TORCH_CHECK_NOT_IMPLEMENTED(!query.is_nested() && !key.is_nested() && !value.is_nested(),
                              "scaled_dot_product_attention: the tpu device holds only dense tensors, not nested ones; "
                              "use .to_padded_tensor() and a mask");
  const bool fused = fused_kernels_enabled() && query.is_floating_point() && !is_transformed(query) &&
                     !is_transformed(key) && !is_transformed(value) && sizes_fit(query, key, value, enable_gqa) &&
                     (!mask || !mask->defined() || mask_fits(*mask, query));
  return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

}  // namespace

void register_attention_choice() { at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention); }

}  // namespace systolic::glue
