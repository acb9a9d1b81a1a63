// The primitive through which devices exchange data. The devices of a group must run the very same program.
#pragma once

#include "ir/program.h"
#include "ir/reduce.h"

namespace systolic {

struct Collective {
  // Those that split or join do so along axis 0.
  enum class Kind : uint8_t { all_reduce, all_gather, reduce_scatter, all_to_all };

  Kind kind;
  // For the two that reduce.
  Combiner combiner;
  // The PJRT ids of the program's replicas, in order.
  Dims devices;
  // Positions in `devices`, group after group. Data moves within each group.
  Dims groups;
  int64_t group_size;
};

Value collective(const Collective& how, const Value& x);

// In the program's order. It must have none inside a function.
std::vector<Collective> collectives_in(const Program& program);

// "all_reduce"
std::string_view name_of(Collective::Kind kind);

// The devices that all its collectives name. Empty for a program that runs alone.
Dims replica_devices(const Program& program);

}  // namespace systolic
