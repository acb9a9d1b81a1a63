// Waiting for work that may take minutes and cannot be cancelled, as a compile.
#pragma once

#include <functional>
#include <future>
#include <string_view>

namespace systolic::runtime {

// `question` says whether SIGINT means that the program wants to stop. It is asked on a thread of its own, which does
// not hold the Lock. Until this is called nothing ends a wait.
void set_interrupt_question(bool (*question)());

// Runs `job` on a thread whose stack is large enough for XLA. Dropping the result does not wait.
std::future<void> run_in_background(std::function<void()> job);

// Runs `job` on another thread and raises what it raises. A terminal shows `doing` once that has taken a second.
// SIGINT ends the main thread's wait with ErrorKind::interrupt. The job then runs on, so it must own all that it uses.
void run_and_wait(std::string_view doing, std::function<void()> job);

}  // namespace systolic::runtime
