#include "runtime/lock.h"

#include <pthread.h>

#include <mutex>
#include <utility>

namespace systolic::runtime {
namespace {

std::mutex mutex;
// How often it has been taken.
size_t turn = 0;
// A count of our own, unlike std::recursive_mutex's, does not
// depend on the thread's id, which changes in a forked child.
thread_local int depth = 0;

void acquire() {
  if (depth++ > 0) return;
  mutex.lock();
  ++turn;
}

void release() {
  if (--depth == 0) mutex.unlock();
}

// A child still frees tensors, so it must not inherit the lock from a thread that does not exist there.
[[maybe_unused]] const int fork_handlers = pthread_atfork(acquire, release, release);

}  // namespace

Lock::Lock() { acquire(); }

Lock::~Lock() { release(); }

bool Lock::is_held_by_this_thread() { return depth > 0; }

Lock::Release::Release(bool& is_undisturbed)
    : is_undisturbed_(is_undisturbed),
      depth_(std::exchange(depth, 0)),
      turn_(turn),
      origin_(std::exchange(Builder::current().origin, nullptr)),
      shared_inputs_(std::exchange(Builder::current().shared_inputs, nullptr)) {
  mutex.unlock();
}

Lock::Release::~Release() {
  mutex.lock();
  is_undisturbed_ = turn++ == turn_;
  depth = depth_;
  Builder::current().origin = origin_;
  Builder::current().shared_inputs = shared_inputs_;
}

}  // namespace systolic::runtime
