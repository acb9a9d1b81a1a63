// The ops behind the inference fast paths of nn.MultiheadAttention and nn.TransformerEncoder, made of other ATen ops.
//
// Given a padding mask, the encoder passes a nested tensor from layer to layer. Ours is a view of the padded batch, so
// the layers see the same sizes whatever the lengths are, and compile once.
#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/_masked_softmax.h>
#include <ATen/ops/_nested_tensor_from_mask_left_aligned_native.h>
#include <ATen/ops/_transformer_encoder_layer_fwd_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include <cmath>
#include "torch/kernels/kernels.h"

namespace systolic::glue {
namespace {

using at::Tensor;

// A mask of this type is [batch, keys]. Any other broadcasts to the scores.
constexpr int64_t kPaddingMask = 1;

std::tuple<Tensor, Tensor> multi_head_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                                int64_t width, int64_t heads, const Tensor& qkv_weight,
                                                const Tensor& qkv_bias, const Tensor& out_weight,
                                                const Tensor& out_bias, const std::optional<Tensor>& mask,
                                                bool need_weights, bool average_weights,
                                                std::optional<int64_t> mask_type) {
  TORCH_CHECK(
      query.dim() == 3 && query.size(2) == width && key.sizes() == query.sizes() && value.sizes() == query.sizes(),
      "expected a query, key and value of equal sizes [batch, length, ", width, "] but got ", query.sizes(), ", ",
      key.sizes(), " and ", value.sizes());
  TORCH_CHECK(heads > 0 && width % heads == 0, "embed_dim ", width, " must divide evenly by num_heads ", heads);
  if (query.numel() == 0) return {query.clone(), Tensor()};
  const auto project = [&](const Tensor& x, int64_t part) {
    const Tensor y = at::linear(x, qkv_weight.narrow(0, part * width, width), qkv_bias.narrow(0, part * width, width));
    return y.unflatten(2, {heads, width / heads}).transpose(1, 2);
  };
  const auto join = [&](const Tensor& mixed) {
    return at::linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias);
  };
  const Tensor q = project(query, 0);
  const Tensor k = project(key, 1);
  const Tensor v = project(value, 2);

  Tensor hidden = mask && mask->defined() ? mask->to(at::kBool) : Tensor();
  if (hidden.defined() && mask_type == kPaddingMask && hidden.dim() == 2) hidden = hidden.unsqueeze(1).unsqueeze(1);
  if (!need_weights) {
    const auto visible = hidden.defined() ? std::optional(hidden.logical_not()) : std::nullopt;
    return {join(at::scaled_dot_product_attention(q, k, v, visible)), Tensor()};
  }
  const Tensor scores = q.div(std::sqrt(q.size(3))).matmul(k.transpose(2, 3));
  const Tensor weights = hidden.defined() ? at::_masked_softmax(scores, hidden, 3) : scores.softmax(3);
  return {join(weights.matmul(v)), average_weights ? weights.mean(1) : weights};
}

// The rows of a [batch, length, width] tensor, each cut to its own length. The lengths are on the host.
Tensor nest(const Tensor& padded, const Tensor& lengths) {
  const int64_t batch = padded.size(0);
  const int64_t width = padded.size(2);
  const Tensor sizes = lengths.new_full({batch, 2}, width);
  const Tensor strides = sizes.clone();
  sizes.select(1, 0).copy_(lengths);
  strides.select(1, 1).fill_(1);
  const Tensor offsets = at::arange(batch, lengths.options()).mul(padded.size(1) * width);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(padded.flatten().clone(), sizes, strides, offsets);
}

// The inverse of nest().
struct Unnested {
  explicit Unnested(const Tensor& nested) {
    const auto* impl = at::native::get_nested_tensor_impl(nested);
    padded = impl->get_unsafe_storage_as_tensor().view({impl->size(0), -1, impl->size(2)});
    lengths = impl->get_nested_sizes().select(1, 0);
    is_padding = at::arange(padded.size(1), lengths.options()).ge(lengths.unsqueeze(1)).to(padded.device());
  }

  Tensor filled_with(double padding) const { return padded.masked_fill(is_padding.unsqueeze(2), padding); }

  Tensor padded;
  Tensor lengths;
  Tensor is_padding;
};

Tensor nested_from_mask(const Tensor& padded, const Tensor& is_token, bool check_mask) {
  TORCH_CHECK(
      padded.dim() == 3 && is_token.scalar_type() == at::kBool && is_token.sizes() == padded.sizes().slice(0, 2),
      "expected a [batch, length, width] input and a bool [batch, length] mask but got ", padded.sizes(), " and ",
      is_token.scalar_type(), is_token.sizes());
  TORCH_CHECK(!check_mask || at::native::NestedTensor_nested_tensor_from_mask_left_aligned(padded, is_token),
              "Mask must be left-aligned without gaps");
  return nest(padded, is_token.cpu().cumprod(1).sum(1));
}

Tensor nested_encoder_layer(const Tensor& source, int64_t width, int64_t heads, const Tensor& qkv_weight,
                            const Tensor& qkv_bias, const Tensor& out_weight, const Tensor& out_bias, bool use_gelu,
                            bool norm_first, double eps, const Tensor& norm1_weight, const Tensor& norm1_bias,
                            const Tensor& norm2_weight, const Tensor& norm2_bias, const Tensor& up_weight,
                            const Tensor& up_bias, const Tensor& down_weight, const Tensor& down_bias,
                            const std::optional<Tensor>& mask, std::optional<int64_t> /*mask_type*/) {
  TORCH_CHECK(!mask || !mask->defined(), "a nested tensor takes no mask");
  const Unnested batch(source);
  // The padding is cleared, as a NaN in it would pass through a weight of 0.
  return nest(at::native::transformer_encoder_layer_forward(
                  batch.filled_with(0), width, heads, qkv_weight, qkv_bias, out_weight, out_bias, use_gelu, norm_first,
                  eps, norm1_weight, norm1_bias, norm2_weight, norm2_bias, up_weight, up_bias, down_weight, down_bias,
                  batch.is_padding, kPaddingMask),
              batch.lengths);
}

Tensor to_padded(const Tensor& nested, double padding, at::OptionalIntArrayRef sizes) {
  const Unnested batch(nested);
  if (!sizes) return batch.filled_with(padding).narrow(1, 0, batch.lengths.max().item<int64_t>()).contiguous();
  TORCH_CHECK_NOT_IMPLEMENTED(*sizes == batch.padded.sizes(), "this nested tensor can be padded only to ",
                              batch.padded.sizes(), ", not ", *sizes);
  return batch.filled_with(padding);
}

}  // namespace

void register_transformer_kernels(torch::Library& aten) {
  aten.impl("_native_multi_head_attention", &multi_head_attention);
  aten.impl("_transformer_encoder_layer_fwd", &at::native::transformer_encoder_layer_forward);
  aten.impl("_nested_tensor_from_mask_left_aligned", &at::native::NestedTensor_nested_tensor_from_mask_left_aligned);
  aten.impl("_nested_tensor_from_mask", &nested_from_mask);
  auto& nested =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::NestedTensorPrivateUse1, __FILE__, __LINE__);
  nested.impl("_transformer_encoder_layer_fwd", &nested_encoder_layer);
  nested.impl("to_padded_tensor", &to_padded);
}

}  // namespace systolic::glue
