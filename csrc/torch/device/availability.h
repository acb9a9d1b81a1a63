#pragma once

#include <functional>

namespace systolic::glue {

// Whether PyTorch should take the device for its accelerator before it is first used, as init_process_group() does to
// choose a backend. `is_available` is Python code.
void set_availability(std::function<bool()> is_available);

}  // namespace systolic::glue
