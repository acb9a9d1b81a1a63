#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace systolic::exec {

// Runs compiles in the order of their requests, on a bounded number of threads. Safe to use from any thread.
//
// A thread ends when it finds no more work, so an idle pool has none for a fork or the process's exit to disturb.
// Threads keep the pool alive, and so it must be held by a shared_ptr.
class CompilePool : public std::enable_shared_from_this<CompilePool> {
 public:
  // A thread for each of the process's cores, within bounds.
  static size_t usual_size();

  explicit CompilePool(size_t size) : size_(size) {}

  // The job must own all that it uses, and must not throw.
  void submit(std::function<void()> job);
  // Runs the oldest waiting job on this thread, and returns whether there was one. A job that needs another's result
  // calls this before it waits, since every thread of the pool may be held by such a job.
  bool run_one();

 private:
  void work();

  const size_t size_;
  std::mutex mutex_;
  std::deque<std::function<void()>> waiting_;
  size_t threads_ = 0;
};

}  // namespace systolic::exec
