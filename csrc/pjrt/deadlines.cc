#include "pjrt/deadlines.h"

#include <mutex>

#include "base/error.h"

namespace systolic::pjrt {
namespace {

using Clock = std::chrono::steady_clock;

struct Deadline {
  std::shared_ptr<Event> done;
  std::chrono::time_point<Clock, std::chrono::duration<double>> due;
  std::string complaint;
};

std::mutex mutex;
// Spares a program that has no collectives the mutex.
std::atomic<bool> any_unfinished = false;

// In the order of their launches. Needs the mutex.
std::vector<Deadline>& unfinished() {
  static auto* all = new std::vector<Deadline>;
  std::erase_if(*all, [](const Deadline& one) { return one.done->is_ready(); });
  any_unfinished = !all->empty();
  return *all;
}

}  // namespace

void set_deadline(std::shared_ptr<Event> done, std::chrono::duration<double> allowed, std::string complaint) {
  const std::scoped_lock lock(mutex);
  unfinished().push_back({std::move(done), Clock::now() + allowed, std::move(complaint)});
  any_unfinished = true;
}

void check_deadlines() {
  if (!any_unfinished) return;
  const std::scoped_lock lock(mutex);
  for (const Deadline& one : unfinished()) check(Clock::now() < one.due, one.complaint);
}

}  // namespace systolic::pjrt
