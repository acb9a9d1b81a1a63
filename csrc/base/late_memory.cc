#include "base/late_memory.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/waiting.h"

// Linux 5.11 brought it, and wheels are built with older headers.
#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

namespace systolic {
namespace {

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }
size_t whole_pages(size_t bytes) { return (bytes + page_bytes() - 1) / page_bytes() * page_bytes(); }

std::atomic<int> fills_under_way = 0;

// Negative if the system refuses, as a container's default profile does.
int page_faults() {
  static const int descriptor = [] {
    auto opened = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC));
    // Anybody may have this kind. A system call that reads the memory too early then fails, and does not wait.
    if (opened < 0) opened = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY));
    uffdio_api api{.api = UFFD_API};
    if (opened < 0 || ioctl(opened, UFFDIO_API, &api) != 0) return -1;
    // A child would find zeros where pages are missing.
    const auto wait_for_fills = [] {
      while (fills_under_way > 0) std::this_thread::yield();
    };
    pthread_atfork(wait_for_fills, nullptr, nullptr);
    exit_at_once_if_busy();
    return opened;
  }();
  return descriptor;
}

}  // namespace

LateMemory::LateMemory(size_t bytes) {
  void* start = mmap(nullptr, whole_pages(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail(ErrorKind::out_of_memory, "the host has no ", bytes, " bytes to pin; free some memory");
  pages_ = {static_cast<char*>(start), whole_pages(bytes)};
}

LateMemory::~LateMemory() { munmap(pages_.data(), pages_.size()); }

bool LateMemory::fill_later(std::span<char> part, std::function<void(char*)> produce) {
  if (page_faults() < 0) return false;
  const size_t offset = (part.data() - data()) % page_bytes();
  const std::span<char> pages(part.data() - offset, whole_pages(offset + part.size()));
  // Reading the old contents keeps the neighbours in the same pages, and waits for an earlier fill.
  auto contents = std::make_shared<std::vector<char>>(pages.begin(), pages.end());
  uffdio_register watched{.range = {reinterpret_cast<uintptr_t>(pages.data()), pages.size()},
                          .mode = UFFDIO_REGISTER_MODE_MISSING};
  const std::scoped_lock lock(mutex_);
  if (ioctl(page_faults(), UFFDIO_REGISTER, &watched) != 0) return false;
  const auto deliver = [memory = shared_from_this(), range = watched.range, contents] {
    const std::scoped_lock lock(memory->mutex_);
    for (size_t done = 0; done < range.len;) {
      uffdio_copy copy{range.start + done, reinterpret_cast<uintptr_t>(contents->data()) + done, range.len - done};
      if (ioctl(page_faults(), UFFDIO_COPY, &copy) != 0 && errno != EAGAIN) break;
      done += std::max<int64_t>(copy.copy, 0);
    }
    ioctl(page_faults(), UFFDIO_UNREGISTER, &range);
    --fills_under_way;
  };
  run_in_background([=, produce = std::move(produce)] {
    produce(contents->data() + offset);
    deliver();
  });
  ++fills_under_way;
  madvise(pages.data(), pages.size(), MADV_DONTNEED);
  return true;
}

}  // namespace systolic
