// The tiled attention (ops/nn/tiled_attention.h) with functions of tensors for its scoring, as flex attention has.
// Both are for use inside a traced function, and must be called without the Lock.
#pragma once

#include "torch/graph/graph_tensors.h"

namespace systolic::glue {

// Scores are [batch, heads, queries, keys], and positions are int32 vectors.
struct ScoringFunctions {
  // From the queries' positions, a bool for each key.
  TensorFunction visible_keys;
  // From the scores and both positions, the new scores.
  TensorFunction modify;
};

// `inputs` are the query, key and value. Gives the output, the log-sum-exp and the largest scores.
Tensors scored_attention(const Tensors& inputs, double scale, const ScoringFunctions& functions);

// `inputs` go on with the gradients of the output and the log-sum-exp, and those two themselves. `modify_backward`
// takes what `modify` does and the new scores' gradient. It gives that of the old, then any others, which are summed.
// The result is the gradients of the query, key and value, then those others.
Tensors scored_attention_backward(const Tensors& inputs, double scale, const ScoringFunctions& functions,
                                  const TensorFunction& modify_backward);

}  // namespace systolic::glue
