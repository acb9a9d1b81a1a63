#pragma once

#include <ATen/core/Generator.h>

#include "ops/support/call.h"

namespace systolic::glue {

// Neither loads the plugin, so that torch.manual_seed costs a CPU program nothing.
const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);
// Also seeds the default generators that do not exist yet.
void seed_default_generators(uint64_t seed);

// Takes the next `draws` places in the stream of `generator`, or of the device's default one.
ops::RandomKey draw_key(const std::optional<at::Generator>& generator, c10::DeviceIndex index, uint64_t draws = 1);

}  // namespace systolic::glue
