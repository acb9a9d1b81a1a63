#pragma once

#include "ir/program.h"

namespace systolic::tuning {

// By position: the products from contractible_mul() that may become one multiply-add with their reader.
//
// XLA copies a cheap sum into each fusion that needs it, and contracts a product only where nothing else in the fusion
// reads it. The copies must agree. So the product must have one reader, of its own size, and no twin that XLA would
// merge it with.
std::vector<bool> find_contractions(const Program& program);

}  // namespace systolic::tuning
