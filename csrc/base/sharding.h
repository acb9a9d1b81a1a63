// How arrays are spread over the devices of one process.
#pragma once

#include <memory>
#include <vector>

#include "base/type.h"

namespace systolic {

// A grid of devices. A partition is one of them, counted in row-major order.
struct Mesh {
  // From 1, in the order in which the process made them.
  int64_t number;
  // The user's axes, each taken apart into primes. XLA then never splits one further.
  Dims axes;
  // By partition: positions among the client's devices, and the plugin's ids.
  Dims devices;
  Dims device_ids;

  int64_t size() const { return std::ssize(devices); }
};

// An array is cut into equal tiles, of which each partition holds one. With no splits, each holds all of it.
struct Sharding {
  struct Split {
    int64_t dimension;
    int64_t mesh_axis;
    friend bool operator==(const Split&, const Split&) = default;
  };
  // By dimension, and the major axis first.
  std::vector<Split> splits;

  // Without the splits that do not divide the sizes, as XLA demands of a program's inputs and outputs.
  Sharding fitted(const Mesh& mesh, const Dims& shape) const;
  // These two need a fitted one.
  Type tile(const Mesh& mesh, Type whole) const;
  Dims tile_start(const Mesh& mesh, const Dims& shape, int64_t partition) const;
  friend bool operator==(const Sharding&, const Sharding&) = default;
};

// The mesh that a program is partitioned over, and how its inputs arrive.
struct Placement {
  std::shared_ptr<const Mesh> mesh;
  std::vector<Sharding> inputs;
  friend bool operator==(const Placement&, const Placement&) = default;
};

}  // namespace systolic
