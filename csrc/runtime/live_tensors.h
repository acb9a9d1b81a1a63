// What takes up a device's memory, for a plan. Everything here needs the Lock.
#pragma once

#include "runtime/extraction.h"
#include "runtime/memory.h"

namespace systolic::runtime {

// The device's buffers while a program runs, without the padding of tiles and the program's own temporaries.
struct Occupancy {
  // Those that it does not use, and the second copies of arguments that it may not overwrite.
  int64_t resident_bytes = 0;
  int64_t argument_bytes = 0;
  // The results that take no argument's place.
  int64_t result_bytes = 0;
};

// Call it just before the launch.
Occupancy occupancy_of(const Memory& memory, const Extraction& work, const Program& program, const ProgramIo& types);

// The computed tensors of one type that one op made.
struct Holding {
  Type type;
  OriginRef origin;
  int64_t count;
};

std::vector<Holding> live_tensors(const Device& device);

}  // namespace systolic::runtime
