// Chooses where a listing is cut, so that its repeats become equal pieces.
#pragma once

#include "passes/blocks/listing.h"

namespace systolic::blocks {

// The steps at which pieces begin, in order, and then the number of steps.
std::vector<size_t> find_boundaries(const Listing& listing, size_t smallest_block);

}  // namespace systolic::blocks
