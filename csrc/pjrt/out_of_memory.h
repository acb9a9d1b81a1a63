// A plugin's reports of too little memory, in words that libraries recognise. Accelerate halves the batch size when an
// error holds " out of memory.", with the stop, and none of a TPU's own messages does.
#pragma once

#include "base/error.h"

namespace systolic::pjrt {

// The error for a plugin's message. A lack of VMEM is an ordinary refusal, since a smaller batch does not cure it.
Error lack_of_memory(std::string_view message);

// An error from lack_of_memory() with the device's name in it. Any other error is returned as it is.
Error with_device_named(const Error& error, int64_t index);

}  // namespace systolic::pjrt
