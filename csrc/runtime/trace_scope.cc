#include "runtime/trace_scope.h"

#include <atomic>

#include "runtime/capture.h"

namespace systolic::runtime {
namespace {

thread_local TraceScope* innermost = nullptr;
// In all threads. Every op asks several times, and in a shared library a thread's variable costs a call.
std::atomic<int> count = 0;

}  // namespace

TraceScope::TraceScope() : outer_(std::exchange(innermost, this)) { ++count; }

TraceScope::~TraceScope() {
  innermost = outer_;
  --count;
}

TraceScope* TraceScope::current() { return count.load(std::memory_order_relaxed) > 0 ? innermost : nullptr; }

void TraceScope::refuse_host_read() {
  check(Capture::current() == nullptr,
        "the host cannot read a tensor, or wait for the device, in work that is being captured; return the tensor and "
        "read it after the call");
  check(innermost == nullptr,
        "the op needs a tensor's value on the host, which is not known while a function is being traced");
}

}  // namespace systolic::runtime
