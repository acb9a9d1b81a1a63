// The defaults that no TPU compiler has seen. A user who meets a fault in one turns it off, and gets a plainer program.
// docs/tpu.md describes each.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace systolic {

enum class Feature : uint8_t {
  // These act when a program is compiled, and come from exec::Options.
  float_guards,
  write_barriers,
  // These act when an op is recorded, and come from recording_features().
  erf_limits,
  embedding_bits,
  expert_loops,
  tile_search,
  vocabulary_tiles,
  // The Python package acts on these.
  recurrent_loops,
  device_corrections,
};

// Which features are on. By default all are.
class Features {
 public:
  // As users write them, in the order of Feature.
  static std::vector<std::string> names();
  // Raises ValueError for a name that is none of those.
  static Features without(const std::vector<std::string>& disabled);

  bool has(Feature feature) const { return ((disabled_ >> static_cast<int>(feature)) & 1) == 0; }
  // For a cache's key.
  uint32_t bits() const { return disabled_; }
  friend bool operator==(const Features&, const Features&) = default;

 private:
  uint32_t disabled_ = 0;
};

// For the ops that any thread records from now on.
Features recording_features();
void set_recording_features(Features features);

}  // namespace systolic
