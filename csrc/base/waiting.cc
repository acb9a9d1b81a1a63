#include "base/waiting.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace systolic {
namespace {

using namespace std::chrono_literals;

// XLA's passes recurse, and a thread's default stack can be as small as 2 MiB.
constexpr size_t kStackBytes = size_t{64} << 20;

WaitHooks hooks;
std::atomic<int> running_jobs = 0;

// Unlike std::async's, this future does not wait when it is dropped.
std::future<void> start_thread(std::function<void()> body) {
  using Task = std::packaged_task<void()>;
  auto task = std::make_unique<Task>(std::move(body));
  std::future<void> result = task->get_future();
  const auto run = [](void* given) -> void* {
    (*std::unique_ptr<Task>(static_cast<Task*>(given)))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run, task.get());
  pthread_attr_destroy(&attributes);
  check(error == 0, "cannot start a thread: ", std::generic_category().message(error));
  std::ignore = task.release();
  return result;
}

// A line that counts seconds, and is wiped at the end.
class Progress {
 public:
  explicit Progress(std::string_view doing) : doing_(doing) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (width_ > 0) std::fprintf(stderr, "\r%*s\r", width_, "");
  }

  void update() {
    const int64_t seconds = (std::chrono::steady_clock::now() - began_) / 1s;
    if (std::exchange(seconds_, seconds) == seconds || doing_.empty() || isatty(STDERR_FILENO) == 0) return;
    width_ = std::fprintf(stderr, "%s", text("\rtorch-systolic: ", doing_, ", ", seconds, " s ").c_str());
  }

 private:
  std::string_view doing_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  int64_t seconds_ = 0;
  int width_ = 0;
};

// XLA's static objects must not be destroyed under a compile, and nobody wants to wait for one that they interrupted.
void leave_if_busy(int status, void*) {
  if (running_jobs == 0) return;
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace

void set_wait_hooks(WaitHooks given) { hooks = given; }

std::future<void> run_in_background(std::function<void()> job) {
  return start_thread([job = std::move(job)] {
    ++running_jobs;
    const std::unique_ptr<std::atomic<int>, void (*)(std::atomic<int>*)> ending(&running_jobs,
                                                                                [](auto* count) { --*count; });
    job();
  });
}

// Handlers run newest first, so this one comes before the destructors of all that exists by now.
void exit_at_once_if_busy() { on_exit(leave_if_busy, nullptr); }

void wait_until(const std::function<bool(std::chrono::milliseconds)>& ends_within, std::string_view doing) {
  if (ends_within(0ms)) return;
  const std::shared_ptr<void> waiting = hooks.begin != nullptr ? hooks.begin() : nullptr;
  Progress progress(doing);
  while (!ends_within(20ms)) {
    progress.update();
    try {
      if (hooks.poll != nullptr) hooks.poll();
    } catch (...) {
      exit_at_once_if_busy();
      throw;
    }
  }
}

}  // namespace systolic
