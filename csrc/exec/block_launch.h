// Launches a program's blocks (passes/blocks/sequence.h), one piece after another.
//
// A plugin refuses a single program before it takes the donated inputs, but it can refuse a piece after earlier ones
// have updated weights in place. Moving the updates to the end would keep every gradient alive until then, and one of
// them could still be refused. So there are three defences:
//   1. Before the first piece, the plugin's own count of free memory must cover the whole sequence and its code.
//   2. A refused piece is tried again once the device is idle, which is when it has the most memory.
//   3. If it is refused again, the updates that have run are handed over (Inputs::on_stranded_output). The step is then
//      applied in part, and no weight is lost.
#pragma once

#include "exec/executor.h"

namespace systolic::exec {

// `executor` launches the pieces. `earlier` is the device's last launch, or null.
pjrt::Launch launch_blocks(Executor& executor, const Executable& executable, const pjrt::Device& device,
                           const Inputs& inputs, std::shared_ptr<pjrt::Event> earlier);

}  // namespace systolic::exec
