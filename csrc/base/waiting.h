// Waits that can last minutes, for a compile or for a device.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <string_view>

namespace systolic {

// How the program around us lives through a wait.
struct WaitHooks {
  // Lets the program's other threads run, until what it returns is freed.
  std::shared_ptr<void> (*begin)() = nullptr;
  // Called every few milliseconds. What it throws ends the wait, as for Ctrl-C.
  void (*poll)() = nullptr;
};
void set_wait_hooks(WaitHooks hooks);

// Calls `ends_within`, which may block for the time that it is given, until that returns true. A terminal shows
// `doing`, if there is one, once it has taken a second.
void wait_until(const std::function<bool(std::chrono::milliseconds)>& ends_within, std::string_view doing = {});

template <class Future>
void wait_for(const Future& future, std::string_view doing = {}) {
  wait_until([&](auto time) { return future.wait_for(time) == std::future_status::ready; }, doing);
}

// Runs `job` on a thread whose stack is large enough for XLA. Dropping the result does not wait, and a wait can be
// interrupted, so the job must own all that it uses.
std::future<void> run_in_background(std::function<void()> job);
// If such a job is still running when the process exits, the static objects that exist by now are not destroyed, and
// nothing waits for the job.
void exit_at_once_if_busy();

}  // namespace systolic
