"""ATen's ops that have more than one right result, by the reason. Every other op must give the CPU's very bits."""


def _names(text):
    return frozenset(text.split())


# Approximations.
FUNCTIONS = _names("""
    exp exp2 expm1 log log2 log1p sin cos atan atan2 asinh sinh cosh tanh sigmoid erf pow sqrt rsqrt hypot xlogy
""")

# Formulas that multiply by a gate such as 1 + erf(x), which cancels.
GATED = _names("gelu gelu_backward silu_backward mish_backward")

# Formulas of several steps, each of which rounds.
FORMULAS = GATED | _names("""
    addcmul addcdiv lerp logaddexp silu mish elu softplus log_sigmoid_forward hardswish elu_backward softplus_backward
    log_sigmoid_backward hardswish_backward sigmoid_backward tanh_backward mse_loss_backward _softmax _safe_softmax
    _log_softmax erfc
""")

# They take the logarithm of a sum that is at least 1, whose rounding is then an absolute error.
LOGARITHMS_OF_SUMS = _names("_log_softmax logsumexp logcumsumexp")

# Sums of products, which may be contracted into multiply-adds.
PRODUCTS = _names("mm bmm mv dot addmm")

# A part of such a product can be subnormal where the whole is not.
LONG_PRODUCTS = _names("prod cumprod")

# The CPU's own kernels round to a narrow dtype between products.
NARROW_INSIDE = LONG_PRODUCTS | _names("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
""")

# Their terms may come in any order, so even equal inputs need not give equal results.
SUMS = (PRODUCTS | NARROW_INSIDE) | _names("""
    sum nansum mean var std logsumexp linalg_vector_norm cumsum logcumsumexp scatter_add scatter_reduce
    index_add index_put embedding_dense_backward unfold_backward reflection_pad1d_backward avg_pool2d
    native_layer_norm native_layer_norm_backward _softmax_backward_data _log_softmax_backward_data nll_loss_forward
    nll_loss2d_forward nll_loss_backward nll_loss2d_backward mse_loss binary_cross_entropy_with_logits
    avg_pool2d_backward convolution convolution_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward col2im
    max_pool2d_with_indices_backward adaptive_max_pool2d_backward upsample_nearest1d_backward put
    upsample_nearest2d_backward replication_pad1d_backward native_group_norm native_group_norm_backward
    native_batch_norm native_batch_norm_backward
""")

# The error of each element is relative to the largest of the result.
NORMWISE = _names("""
    _fft_r2c _fft_c2r _fft_c2c linalg_cholesky_ex _linalg_solve_ex linalg_lu_solve linalg_solve_triangular linalg_inv_ex
    _linalg_slogdet _linalg_eigh linalg_qr
""")

# Either zero is the larger of 0 and -0. The CPU's own choice depends on the element's place in a vector.
CHOICES = _names(
    "maximum minimum clamp clamp_min clamp_max relu hardtanh amax amin max min cummax topk kthvalue median"
)

# The CPU's vector loop and its scalar loop take different branches at a NaN.
BRANCHING_AT_NAN = _names("elu_backward hardtanh_backward hardswish_backward")

# With a narrow tensor and a number, some of the CPU's kernels round the number to the narrow dtype first.
ARITHMETIC = _names("add sub rsub mul div")
