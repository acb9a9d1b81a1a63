#pragma once

#include "ir/value.h"

namespace systolic::ops {

// log(x**a * exp(-x) / gamma(a)), without the cancellation that those three terms suffer for a large a.
Value log_gamma_kernel(const Value& a, const Value& x);

}  // namespace systolic::ops
