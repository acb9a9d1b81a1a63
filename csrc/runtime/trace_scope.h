#pragma once

#include "runtime/checks.h"

namespace systolic::runtime {

// While one of these lives, the ops of its thread describe a function instead of doing work: what they write is not
// pending, nothing is launched, and their checks come here. Ending it needs the Lock.
class TraceScope {
 public:
  TraceScope();
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope();

  // This thread's innermost, or null.
  static TraceScope* current();
  // Raises if there is one, since a function's parameters have no values yet.
  static void refuse_host_read();

  Checks checks;
  bool has_backward = false;

 private:
  TraceScope* outer_;
};

}  // namespace systolic::runtime
