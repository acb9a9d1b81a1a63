#include "base/features.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"

namespace systolic {
namespace {

std::atomic<Features> features_for_recording;

}  // namespace

std::vector<std::string> Features::names() {
  return {"float_guards", "write_barriers",   "erf_limits",      "embedding_bits",    "expert_loops",
          "tile_search",  "vocabulary_tiles", "recurrent_loops", "device_corrections"};
}

Features Features::without(const std::vector<std::string>& disabled) {
  const std::vector<std::string> known = names();
  Features features;
  for (const std::string& name : disabled) {
    const auto found = std::ranges::find(known, name);
    check_value(found != known.end(), "there is no feature '", name, "'");
    features.disabled_ |= 1U << (found - known.begin());
  }
  return features;
}

Features recording_features() { return features_for_recording; }

void set_recording_features(Features features) { features_for_recording = features; }

}  // namespace systolic
