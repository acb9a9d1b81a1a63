#pragma once

#include <cstdint>

namespace systolic {

// How many more memory mappings Linux allows this process (vm.max_map_count), or a great many if it does not say.
// It takes milliseconds.
int64_t spare_mappings();

}  // namespace systolic
