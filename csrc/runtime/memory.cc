#include "runtime/memory.h"

#include <unistd.h>

#include <cmath>

#include "base/error.h"
#include "pjrt/placeholder.h"

namespace systolic::runtime {
namespace {

std::string gibibytes(int64_t bytes) {
  return text(std::round(static_cast<double>(static_cast<uint64_t>(bytes)) / 0x1p30 * 100) / 100, " GiB");
}

}  // namespace

Memory::Memory(const pjrt::Device& device, int index)
    : device(device),
      index(index),
      physical_capacity(device.memory_limit().value_or(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))) {}

bool Memory::has_room(int64_t bytes) const {
  return bytes <= capacity - std::max<int64_t>(0, bytes_in_use() - pjrt::placeholder_bytes);
}

void Memory::reserve(std::string_view what, int64_t bytes) {
  if (!has_room(bytes)) refuse(what, bytes);
  raise_peak(bytes_in_use() + bytes);
}

int64_t Memory::raise_peak(int64_t bytes) {
  int64_t peak = peak_bytes;
  while (peak < bytes && !peak_bytes.compare_exchange_weak(peak, bytes)) continue;
  return std::max(peak, bytes);
}

void Memory::refuse(std::string_view what, int64_t bytes) const {
  // Accelerate looks for " out of memory.", with the stop.
  fail(ErrorKind::out_of_memory, "tpu:", index, " is out of memory. Here ", what, " needs ", gibibytes(bytes), ", and ",
       gibibytes(bytes_in_use()), " of ", gibibytes(capacity), " are in use. Free some tensors, or use smaller ones");
}

}  // namespace systolic::runtime
