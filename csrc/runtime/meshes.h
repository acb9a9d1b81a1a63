// The meshes of a process, and what they mean for storages and programs. All but Meshes needs the Lock.
#pragma once

#include <mutex>

#include "runtime/extraction.h"
#include "runtime/lock.h"

namespace systolic::runtime {

// Safe to use from any thread. A mesh lasts as long as the process.
class Meshes {
 public:
  // `devices` are positions among the client's.
  std::shared_ptr<const Mesh> add(const pjrt::Client& client, const Dims& axes, const Dims& devices);
  std::shared_ptr<const Mesh> at(int64_t number) const;
  bool is_empty() const { return is_empty_; }

 private:
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<const Mesh>> all_;
  std::atomic<bool> is_empty_ = true;
};

// Gives the storage a Mark, and shards what it holds. It may let go of the Lock.
void mark(const Lock& lock, DeviceStorage& storage, const Mark& wanted);
// Takes the storage off its mesh, which computes it. It lets go of the Lock.
void unmark(const Lock& lock, DeviceStorage& storage);
// The number of the mesh that the storage is marked for or was computed on, or 0.
int64_t mesh_number(const DeviceStorage& storage);
// Whether the contents are parked, or whole on one device and nowhere else. A program on a mesh would copy all of them
// to every device, so their tiles are sent from the host instead.
bool is_off_mesh(const Value& contents);

// The part of the batch that belongs to one mesh, if it has work for several.
std::optional<Batch> first_mesh_of(const Batch& batch);

// The program, with the placement that the work's inputs have or should get, if the work is for a mesh.
std::shared_ptr<const Program> placed(std::shared_ptr<const Program> program, const Extraction& work,
                                      const ProgramIo& types, const Meshes& meshes);

// What all storages hold on one of the client's devices. Pending contents count as their Mark says, or else as whole.
int64_t bytes_held_on(int64_t device);

}  // namespace systolic::runtime
