#include "passes/partitioning/splits.h"

#include <algorithm>

namespace systolic::partitioning {
namespace {

size_t shared_length(const Dims& a, const Dims& b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

// The axes that a dimension still lacks, if those that it has are all in their places.
Dims lacking(const Dims& own, const Dims& wanted) {
  return shared_length(own, wanted) == own.size() ? wanted.from(own.size()) : Dims{};
}

// Each of these four is one step from `now` towards `to`, or leaves it as it is.
Splits after_slice(const Mesh& mesh, Splits now, const Splits& to) {
  for (size_t i = 0; i < now.size(); ++i) extend(mesh, now, i, to[i], devices_along(mesh, to[i]));
  return now;
}

Splits after_all_to_all(const Mesh& /*mesh*/, Splits now, const Splits& to) {
  for (Dims& source : now) {
    for (size_t kept = 0; kept < source.size(); ++kept) {
      const Dims moved = source.from(kept);
      for (size_t i = 0; i < now.size(); ++i) {
        if (shared_length(moved, lacking(now[i], to[i])) < moved.size()) continue;
        now[i].append(moved);
        source.resize(kept);
        return now;
      }
    }
  }
  return now;
}

// Two axes of one size change places, which keeps the tiles' shape.
Splits after_permutation(const Mesh& mesh, Splits now, const Splits& to) {
  for (size_t i = 0; i < now.size(); ++i) {
    for (size_t k = 0; k < std::min(now[i].size(), to[i].size()); ++k) {
      const int64_t present = now[i][k];
      const int64_t wanted = to[i][k];
      if (mesh.axes[present] != mesh.axes[wanted]) break;
      for (Dims& axes : now) std::ranges::replace(axes, wanted, present);
      now[i][k] = wanted;
    }
  }
  return now;
}

// The minor axes of one dimension. Axes that `to` lacks go first, since the others may then move without a gather.
Splits after_all_gather(const Mesh& /*mesh*/, Splits now, const Splits& to) {
  const Dims wanted = joined(to);
  for (Dims& axes : now) {
    const size_t before = axes.size();
    while (!axes.empty() && !wanted.contains(axes.back())) axes.pop_back();
    if (axes.size() < before) return now;
  }
  for (size_t i = 0; i < now.size(); ++i) {
    if (shared_length(now[i], to[i]) == now[i].size()) continue;
    now[i].pop_back();
    break;
  }
  return now;
}

}  // namespace

Splits splits_of(const Sharding& sharding, int64_t rank) {
  Splits splits(rank);
  for (const auto& [dimension, axis] : sharding.splits) splits[dimension].push_back(axis);
  return splits;
}

Sharding sharding_of(const Splits& splits) {
  Sharding sharding;
  for (int64_t dimension = 0; dimension < std::ssize(splits); ++dimension) {
    for (const int64_t axis : splits[dimension]) sharding.splits.push_back({dimension, axis});
  }
  return sharding;
}

Dims joined(const Splits& splits) {
  Dims axes;
  for (const Dims& some : splits) axes.append(some);
  return axes;
}

bool extend(const Mesh& mesh, Splits& splits, size_t dimension, const Dims& axes, int64_t size) {
  Dims& own = splits[dimension];
  const size_t before = own.size();
  for (const int64_t axis : lacking(own, axes)) {
    if (size == 0 || size % (devices_along(mesh, own) * mesh.axes[axis]) != 0 || joined(splits).contains(axis)) break;
    own.push_back(axis);
  }
  return own.size() > before;
}

// An axis cuts each run of so many consecutive elements into equal parts. It keeps its effect wherever the new shape
// can cut runs of that length.
Splits reshaped(const Mesh& mesh, const Splits& splits, const Dims& from, const Dims& to) {
  Dims runs = Dims::filled(mesh.axes.size(), -1);
  for (size_t i = 0; i < from.size(); ++i) {
    int64_t run = product(from.from(i));
    for (const int64_t axis : splits[i]) runs[axis] = std::exchange(run, run / mesh.axes[axis]);
  }
  Splits result(to.size());
  for (size_t i = 0; i < to.size(); ++i) {
    for (int64_t size = to[i]; size > 1; size /= mesh.axes[result[i].back()]) {
      const int64_t axis = std::ranges::find(runs, size * product(to.from(i + 1))) - runs.begin();
      if (axis == std::ssize(runs) || size % mesh.axes[axis] != 0) break;
      result[i].push_back(axis);
    }
  }
  return result;
}

Dims displaced_axes(const Splits& from, const Splits& to) {
  Dims axes;
  for (size_t i = 0; i < from.size(); ++i) axes.append(from[i].from(shared_length(from[i], to[i])));
  return axes;
}

std::vector<Splits> route(const Mesh& mesh, Splits from, const Splits& to) {
  std::vector<Splits> stops;
  while (from != to) {
    for (const auto step : {after_slice, after_all_to_all, after_permutation, after_all_gather}) {
      Splits next = step(mesh, from, to);
      if (next == from) continue;
      from = stops.emplace_back(std::move(next));
      break;
    }
  }
  return stops;
}

int64_t bytes_moved(const Mesh& mesh, const Type& whole, const Splits& from, const Splits& to) {
  int64_t bytes = 0;
  const Splits* before = &from;
  const std::vector<Splits> stops = route(mesh, from, to);
  for (const Splits& stop : stops) {
    if (!displaced_axes(*before, stop).empty()) bytes += whole.bytes() / devices_along(mesh, joined(stop));
    before = &stop;
  }
  return bytes;
}

}  // namespace systolic::partitioning
