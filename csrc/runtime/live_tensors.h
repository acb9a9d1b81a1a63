// What takes up a device's memory, for a plan. On a mesh, sizes are those of one tile. Everything here needs the Lock.
#pragma once

#include "exec/executor.h"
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
Occupancy occupancy_of(const Memory& memory, const Extraction& work, const exec::Executable& executable,
                       const ProgramIo& types);

// The computed tensors of one type that one line made.
struct Holding {
  Type type;
  OriginRef origin;
  // The id of each one's storage, or 0 where only pending work holds it.
  std::vector<uint64_t> storages;
};

struct LiveTensors {
  std::vector<Holding> holdings;
  // For each output of the work: the id of the storage that it is for, or 0.
  std::vector<uint64_t> outputs;
};

// `work`, if there is any, is about to be launched.
LiveTensors live_tensors(const Device& device, const Extraction* work = nullptr);

}  // namespace systolic::runtime
