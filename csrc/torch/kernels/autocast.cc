// torch.autocast("tpu") follows the CPU's policy, so that results have the CPU's dtypes.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "base/words.h"
#include "torch/device/device.h"
#include "torch/device/versions.h"
#include "torch/dispatch/adapter.h"
#include "torch/kernels/kernels.h"

namespace systolic::glue {
namespace {

enum class Policy : uint8_t { lower, float32, widest };

constexpr std::string_view kLower =
    "conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding conv_transpose1d conv_transpose2d.input "
    "conv_transpose3d.input conv_tbc _convolution.deprecated mm bmm addmm addbmm baddbmm matmul linear linalg_vecdot "
    "prelu _addmm_activation scaled_dot_product_attention _native_multi_head_attention";

constexpr std::string_view kFloat32 =
    "avg_pool3d adaptive_avg_pool3d adaptive_max_pool3d max_pool3d max_unpool2d max_unpool3d "
    "fractional_max_pool2d fractional_max_pool3d grid_sampler grid_sampler_2d grid_sampler_3d "
    "_grid_sampler_2d_cpu_fallback "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d "
    "binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss ctc_loss.IntList "
    "ctc_loss.Tensor hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss "
    "multilabel_margin_loss multilabel_margin_loss_forward nll_loss nll_loss2d poisson_nll_loss smooth_l1_loss "
    "soft_margin_loss triplet_margin_loss "
    "cdist polar prod prod.dim_int quantile quantile.scalar nanquantile nanquantile.scalar stft stft.center trace "
    "view_as_complex fake_quantize_per_tensor_affine "
    "fft_fft fft_ifft fft_fft2 fft_ifft2 fft_fftn fft_ifftn fft_rfft fft_irfft fft_rfft2 fft_irfft2 fft_rfftn "
    "fft_irfftn "
    "fft_hfft fft_ihfft "
    "cholesky_inverse cholesky_solve geqrf inverse lu_solve _lu_with_info orgqr ormqr pinverse svd "
    "triangular_solve linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_eig linalg_eigh "
    "linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq "
    "linalg_matrix_rank "
    "linalg_matrix_rank.tol_tensor linalg_matrix_rank.atol_rtol_tensor linalg_matrix_rank.atol_rtol_float linalg_qr "
    "linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve";

constexpr std::string_view kWidest = "cat stack index_copy";

c10::ScalarType target_type(Policy policy, std::span<const c10::IValue> arguments) {
  if (policy == Policy::float32) return c10::kFloat;
  c10::ScalarType type = at::autocast::get_autocast_dtype(kTpu);
  if (policy == Policy::lower) return type;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (at::autocast::is_eligible(tensor, kTpu) && tensor.scalar_type() != type) type = c10::kFloat;
    });
  }
  return type;
}

// One boxed kernel, where ATen's macros would compile a template for each op.
template <Policy policy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  const c10::ScalarType type = target_type(policy, arguments);
  for (c10::IValue& argument : arguments) {
    argument =
        with_tensors(argument, [&](const at::Tensor& tensor) { return at::autocast::cached_cast(type, tensor, kTpu); });
  }
  op.callBoxed(stack);
}

template <Policy policy>
void register_policy(torch::Library& aten, std::string_view names) {
  for (const std::string_view name : words_of(names)) {
    aten.impl(std::string(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&cast_and_call<policy>>());
  }
}

}  // namespace

void register_autocast() {
  const auto library = [](const char* name) -> torch::Library& {
    return *new torch::Library(torch::Library::IMPL, name, c10::DispatchKey::AutocastPrivateUse1, __FILE__, __LINE__);
  };
  library("_").fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = library("aten");
  register_policy<Policy::lower>(aten, kLower);
  register_policy<Policy::float32>(aten, kFloat32);
  register_policy<Policy::float32>(aten, kMoreFloat32Ops);
  register_policy<Policy::widest>(aten, kWidest);
  register_policy<Policy::widest>(aten, kMoreWidestOps);
  at::autocast::set_autocast_dtype(kTpu, c10::kBFloat16);
}

}  // namespace systolic::glue
