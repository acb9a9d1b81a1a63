// All that differs between the supported releases of PyTorch's C++ API.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include <string_view>

#if TORCH_VERSION_MINOR < 13
#include <torch/csrc/autograd/function.h>
#else
#include <torch/csrc/autograd/node.h>
#endif

// Kineto's interface for outside devices is no stable one, and is followed for one series.
#define SYSTOLIC_HAS_DEVICE_PROFILER (TORCH_VERSION_MINOR == 13)

namespace systolic::glue {

// The meta kernel of the fused attention op, which torch.compile calls, needs a batch axis before 2.12.
inline constexpr int64_t kLeastAttentionRank = TORCH_VERSION_MINOR < 12 ? 4 : 3;

// Ops that come and go, by their policy under autocast.
#if TORCH_VERSION_MINOR < 13
inline constexpr std::string_view kMoreFloat32Ops = "cholesky qr prod.dim_Dimname";
inline constexpr std::string_view kMoreWidestOps = "index_copy.dimname";
#else
inline constexpr std::string_view kMoreFloat32Ops = TORCH_VERSION_MINOR < 14 ? "cholesky qr" : "linalg_matrix_sqrth";
inline constexpr std::string_view kMoreWidestOps;
#endif

inline bool asks_for_timing(c10::EventFlag flag) {
#if TORCH_VERSION_MINOR < 16
  return flag == c10::EventFlag::BACKEND_DEFAULT;
#else
  return flag & c10::EventFlag::TIMING;
#endif
}

}  // namespace systolic::glue
