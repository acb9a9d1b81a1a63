#pragma once

#include "base/type.h"

namespace systolic::estimate {

// The memory that an array takes on a TPU. Its two innermost axes are padded to tiles of 8 by 128, and XLA chooses
// which two those are.
int64_t padded_bytes(const Type& type);

}  // namespace systolic::estimate
