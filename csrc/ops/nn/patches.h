#pragma once

#include "ops/nn/spatial.h"

namespace systolic::ops {

// What a complete Window over x's last axes sees, as [leading axes..., taps..., positions...].
Value patches(const Value& x, const Window& window);

}  // namespace systolic::ops
