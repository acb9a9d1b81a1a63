#include "pjrt/out_of_memory.h"

#include <algorithm>
#include <cctype>

namespace systolic::pjrt {
namespace {

constexpr std::string_view kSomeDevice = "the tpu device";

// A report on HBM goes on to list the other memories, so the first that is named counts.
bool is_about_memory_in_core(std::string_view message) {
  std::string lower(message);
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return std::min({lower.find("vmem"), lower.find("smem"), lower.find("sflag")}) < lower.find("hbm");
}

}  // namespace

Error lack_of_memory(std::string_view message) {
  if (is_about_memory_in_core(message)) {
    return {ErrorKind::runtime, text("one op or kernel does not fit in the TPU core's own memory, which a smaller "
                                     "batch seldom cures; give a Pallas kernel smaller blocks. In detail: ",
                                     message)};
  }
  return {ErrorKind::out_of_memory,
          text(kSomeDevice, " is out of memory. Free some tensors, or use smaller ones. In detail: ", message)};
}

Error with_device_named(const Error& error, int64_t index) {
  const std::string_view message = error.what();
  if (error.kind() != ErrorKind::out_of_memory || !message.starts_with(kSomeDevice)) return error;
  return {error.kind(), text("tpu:", index, message.substr(kSomeDevice.size()))};
}

}  // namespace systolic::pjrt
