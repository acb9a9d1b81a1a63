// How each value of a program on a mesh would best be split. Like Shardy, it carries what is known along factors, in
// both directions, and through the ops that only pass values on before it does through products and broadcasts.
#pragma once

#include "passes/dataflow/dataflow.h"

namespace systolic::partitioning {

// Fills in the splits of every step, also in the bodies of loops. They are wishes, which need not suit any op.
void propagate(Dataflow& flow, const Placement& placement);

// The splits that a step asks for, if it is a constraint for this mesh. Those that do not divide are left out.
std::optional<Splits> demand_of(const Step& step, const Mesh& mesh);

}  // namespace systolic::partitioning
