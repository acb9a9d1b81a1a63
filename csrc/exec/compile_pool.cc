#include "exec/compile_pool.h"

#include <sched.h>

#include <algorithm>

#include "base/waiting.h"

namespace systolic::exec {

size_t CompilePool::usual_size() {
  // With fewer, a compile that was interrupted, or another thread's long one, could hold up every small program.
  constexpr int kLeast = 4;
  // A large compile takes gigabytes, and XLA has threads of its own within each.
  constexpr int kMost = 16;
  cpu_set_t cores;
  return std::clamp(sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : kMost, kLeast, kMost);
}

void CompilePool::submit(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  if (threads_ < size_) {
    run_in_background([pool = shared_from_this()] { pool->work(); });
    ++threads_;
  }
  waiting_.push_back(std::move(job));
}

bool CompilePool::run_one() {
  std::unique_lock lock(mutex_);
  if (waiting_.empty()) return false;
  const std::function<void()> job = std::move(waiting_.front());
  waiting_.pop_front();
  lock.unlock();
  job();
  return true;
}

void CompilePool::work() {
  // Exit handlers run newest first, and the compiler makes most of its static objects during its first compile.
  static std::once_flag before_first_compile;
  static std::once_flag after_first_compile;
  std::call_once(before_first_compile, exit_at_once_if_busy);
  while (true) {
    while (run_one()) std::call_once(after_first_compile, exit_at_once_if_busy);
    const std::scoped_lock lock(mutex_);
    if (!waiting_.empty()) continue;
    --threads_;
    return;
  }
}

}  // namespace systolic::exec
