// Each registers one kind of kernel with the dispatcher.
#pragma once

#include <string>
#include <vector>

namespace torch {
class Library;
}

namespace systolic::glue {

// Allocation, views and resizing: the ops that only handle metadata.
void register_storage_kernels(torch::Library& aten);
// Transfers between the host and devices.
void register_copy_kernels(torch::Library& aten);
// The core's lowerings, each under its functional, in-place and out= names.
void register_lowerings(torch::Library& aten);
void register_determinants(torch::Library& aten);
void register_transformer_kernels(torch::Library& aten);
void register_attention_choice();
void register_fallback();
void register_autocast();

// The names that register_lowerings() has served, as "aten::add.Tensor".
const std::vector<std::string>& lowered_ops();
// The lowerings that it could not bind, each with the reason. A test holds this empty.
const std::vector<std::string>& unbound_lowerings();

}  // namespace systolic::glue
