#include "runtime/long_wait.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/error.h"

namespace systolic::runtime {
namespace {

using namespace std::chrono_literals;

// XLA's passes recurse, and a thread's default stack can be as small as 2 MiB.
constexpr size_t kStackBytes = size_t{64} << 20;

bool (*interrupt_question)() = nullptr;
std::atomic<int> running_jobs = 0;

// Unlike std::async's, this future does not wait when it is dropped.
template <class Result>
std::future<Result> start_thread(std::function<Result()> body) {
  using Task = std::packaged_task<Result()>;
  auto task = std::make_unique<Task>(std::move(body));
  std::future<Result> result = task->get_future();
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

// Listens in on SIGINT, which still reaches the handler that the program has set.
class Interrupts {
 public:
  Interrupts() {
    if (interrupt_question == nullptr || gettid() != getpid()) return;
    sigaction(SIGINT, nullptr, &previous);
    if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) return;
    struct sigaction ours = previous;
    ours.sa_flags |= SA_SIGINFO;
    ours.sa_sigaction = listen;
    has_come = false;
    is_listening_ = sigaction(SIGINT, &ours, nullptr) == 0;
  }
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;
  ~Interrupts() {
    if (is_listening_) sigaction(SIGINT, &previous, nullptr);
  }

  // It never blocks: the question may need the GIL, whose holder may be waiting for the Lock.
  bool end_the_wait() {
    if (is_listening_ && !answer_.valid() && has_come.exchange(false)) answer_ = start_thread<bool>(interrupt_question);
    return answer_.valid() && answer_.wait_for(10ms) == std::future_status::ready && answer_.get();
  }

 private:
  static void listen(int signal, siginfo_t* details, void* context) {
    if ((previous.sa_flags & SA_SIGINFO) != 0) {
      previous.sa_sigaction(signal, details, context);
    } else {
      previous.sa_handler(signal);
    }
    has_come = true;
  }

  static inline struct sigaction previous{};
  static inline std::atomic<bool> has_come = false;
  bool is_listening_ = false;
  std::future<bool> answer_;
};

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
    if (std::exchange(seconds_, seconds) == seconds || isatty(STDERR_FILENO) == 0) return;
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

void set_interrupt_question(bool (*question)()) { interrupt_question = question; }

std::future<void> run_in_background(std::function<void()> job) {
  return start_thread<void>([job = std::move(job)] {
    ++running_jobs;
    const std::unique_ptr<std::atomic<int>, void (*)(std::atomic<int>*)> ending(&running_jobs,
                                                                                [](auto* count) { --*count; });
    job();
  });
}

void run_and_wait(std::string_view doing, std::function<void()> job) {
  Interrupts interrupts;
  Progress progress(doing);
  std::future<void> done = run_in_background(std::move(job));
  while (done.wait_for(20ms) != std::future_status::ready) {
    progress.update();
    if (!interrupts.end_the_wait()) continue;
    // Handlers run newest first, so this one comes before the destructors of all that exists by now.
    on_exit(leave_if_busy, nullptr);
    fail(ErrorKind::interrupt, "interrupted while ", doing);
  }
  done.get();
}

}  // namespace systolic::runtime
