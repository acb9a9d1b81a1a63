// PyTorch's `@` merges batch and heads into one dimension before a product, and a linear layer merges batch and length.
// No sharding describes such a dimension if its minor part is split. So the merge is moved behind the ops that read it,
// where the reshape that follows the product usually undoes it.
#pragma once

#include "passes/dataflow/dataflow.h"

namespace systolic::partitioning {

// Each has the sizes of dimensions that some reshape merges into one.
using Merges = std::vector<Dims>;

// The merges that lose one of the splits that `wished` has.
Merges merges_of_split_dimensions(const Dataflow& wished, const Mesh& mesh);

// It moves every merge of such sizes, since the first would have hidden the splits from those that follow it.
std::shared_ptr<const Program> with_merges_put_off(const Program& program, const Merges& merges);

}  // namespace systolic::partitioning
