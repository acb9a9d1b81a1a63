#include "base/mappings.h"

#include <algorithm>
#include <fstream>
#include <iterator>

namespace systolic {

int64_t spare_mappings() {
  int64_t limit = 0;
  if (!(std::ifstream("/proc/sys/vm/max_map_count") >> limit)) return INT32_MAX;
  std::ifstream mappings("/proc/self/maps");
  return limit - std::count(std::istreambuf_iterator<char>(mappings), {}, '\n');
}

}  // namespace systolic
