// A marked tensor's gradient is sharded like the tensor. A native hook does that, which Python never sees: it is not
// pickled, and it stands aside for a gradient that is missing, sparse or batched, and once the tensor has left its
// mesh.
#pragma once

#include <ATen/core/TensorBase.h>

namespace systolic::glue {

// Hooks the leaf that `tensor` is or views, unless that has the hook. Needs the Lock. Each op that uses a marked tensor
// calls this, since a copy of a parameter has no hooks, and Tensor.register_hook() drops the native ones.
void shard_leaf_gradient(const at::TensorBase& tensor);

// Has any tensor's gradient follow the Mark that it has now, or its lack of one. Called without the Lock.
void shard_gradient(const at::TensorBase& tensor);

}  // namespace systolic::glue
