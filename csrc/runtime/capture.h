// Traces work that reads and writes tensors which are not its arguments, such as a whole training step.
//
// While a Capture lives, its thread sees a parameter in place of the contents of each older storage, and its writes to
// such a storage go here. Other threads see the storages as they are. Everything here needs the Lock.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <unordered_map>

#include "ir/value.h"

namespace systolic::runtime {

class Device;
class DeviceStorage;

// Make it inside a TraceScope.
class Capture {
 public:
  explicit Capture(Device& device);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  // The storages that it made and that still live are left unwritten.
  ~Capture();

  // This thread's, or null. It needs no Lock.
  static Capture* current() { return count_.load(std::memory_order_relaxed) > 0 ? of_this_thread() : nullptr; }

  // An older storage that the work has used.
  struct Borrowed {
    // Null once it has been freed. `last_contents` are then what it really held.
    DeviceStorage* storage;
    Value last_contents;
    // Undefined if it was never written, and the work has not read it.
    Value parameter;
    Value contents;
  };
  const std::deque<Borrowed>& borrowed() const { return borrowed_; }
  // The storages that the work has made and that still live, by id.
  const std::map<uint64_t, DeviceStorage*>& made() const { return made_; }
  Device& device() const { return device_; }

 private:
  friend class DeviceStorage;
  static Capture* of_this_thread();
  // What stands for the contents of an older storage, or null for one that the work has made. `type` is how the work
  // looks at all of it, if that is known.
  Value* stand_in_for(const DeviceStorage& storage, const Value& real, const Type* type);
  void note_made(DeviceStorage& storage);
  static void note_freed(const DeviceStorage& storage, const Value& real);

  // In all threads. It is defined in the core, since the glue would have its own copy of an inline variable.
  static std::atomic<int> count_;
  Device& device_;
  std::deque<Borrowed> borrowed_;
  std::unordered_map<uint64_t, Borrowed*> borrowed_by_id_;
  std::map<uint64_t, DeviceStorage*> made_;
};

}  // namespace systolic::runtime
