// A launch with collectives never ends if a peer fails to launch it, and nor does whatever is queued behind it. PJRT
// has no way to cancel it, but the host can stop waiting. Safe to use from any thread.
#pragma once

#include <chrono>

#include "pjrt/client.h"

namespace systolic::pjrt {

// While `done` is overdue, every wait for a device raises `complaint`.
void set_deadline(std::shared_ptr<Event> done, std::chrono::duration<double> allowed, std::string complaint);
// Raises if any is overdue.
void check_deadlines();

}  // namespace systolic::pjrt
