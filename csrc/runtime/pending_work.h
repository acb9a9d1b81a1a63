// What one thread has recorded for one device, and has not launched.
//
// An op only records: it leaves a Value in a storage. Work runs when the planner says so, and what runs is everything
// that the thread's live storages still need. Everything here needs the Lock.
#pragma once

#include "runtime/extraction.h"
#include "runtime/lock.h"
#include "runtime/rollback.h"

namespace systolic::runtime {

// A storage that an op is about to use. See LoopDetector::touch.
struct Use {
  DeviceStorage* storage;
  uint64_t manner;
  bool is_parameter;
};

using cuts::OpKind;

struct Operation {
  uint64_t id;
  std::span<const Use> uses;
  OpKind kind = OpKind::plain;
  // How many ordinary ops it stands for.
  size_t weight = 1;
};

class PendingWork : public std::enable_shared_from_this<PendingWork> {
 public:
  // For the calling thread.
  explicit PendingWork(Device& device);

  // May run pending work, and raise what earlier work has found, so call it before reading any storage.
  void begin_op(const Lock& lock, const Operation& op);
  void add_checks(const Checks& checks);
  void note_upload(const Lock& lock, int64_t bytes);

  // Tells the planner, and runs what that decides, with `wanted` if it is defined. If the work cannot run it is rolled
  // back, and this raises.
  void report(const Lock& lock, cuts::Trigger trigger, const Value& wanted = {});
  // The same for another thread's work. A failure is kept for that thread.
  void report_from_outside(const Lock& lock, cuts::Trigger trigger);
  // Takes up a storage that an earlier failure has set aside.
  void adopt(DeviceStorage& storage);

  // Makes this thread answerable for a launch, and some of its checks.
  void watch(const std::shared_ptr<Outcome>& outcome, CheckMask checks);
  void wait_for_checks(const Lock& lock);
  // The first failure among the launches that are known to have ended. Each is given once.
  std::optional<Error> take_failure(bool unless_told_elsewhere = false);
  void raise_failure();

  uint64_t thread_id() const { return thread_id_; }
  bool has_ended() const { return thread_.expired(); }
  bool is_empty() const;
  // Since work last ran.
  size_t op_count() { return detector_.window().weight; }

 private:
  friend class DeviceStorage;
  cuts::StorageUse new_storage() { return detector_.new_storage(); }
  void note_write(DeviceStorage& storage);
  void list(DeviceStorage& storage);
  void forget(DeviceStorage& storage);

  void note_kind(OpKind kind);
  std::optional<cuts::Cut> decide(cuts::Trigger trigger);
  void run(const Lock& lock, const cuts::Cut& cut, const Value& wanted);
  Batch collect(const cuts::Cut& cut, const Value& wanted);
  void recover(const Lock& lock, const Error& error, const Value& wanted, std::span<const TrainingStep> steps);
  void drop_finished();
  void set_aside();

  Device& device_;
  const uint64_t thread_id_;
  const std::weak_ptr<void> thread_;
  cuts::LoopDetector detector_;
  std::vector<DeviceStorage*> storages_;
  Checks checks_;
  // Those that the window holds a part of. The first may have begun in an earlier one.
  std::vector<TrainingStep> steps_;
  bool has_forward_ = false;
  // Only its own thread knows when the other ranks launch those.
  bool has_collectives_ = false;
  Taints watched_;
  std::optional<Error> failure_;
};

}  // namespace systolic::runtime
