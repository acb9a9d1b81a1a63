// Host memory whose contents may arrive later. Whoever touches it too early waits for them, in the kernel, so no way
// of reading it can see anything else: not NumPy, not a raw pointer. It rests on Linux's userfaultfd.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>

namespace systolic {

// Whole pages, which nothing else shares.
class LateMemory : public std::enable_shared_from_this<LateMemory> {
 public:
  explicit LateMemory(size_t bytes);
  LateMemory(const LateMemory&) = delete;
  LateMemory& operator=(const LateMemory&) = delete;
  ~LateMemory();

  char* data() const { return pages_.data(); }

  // Has `produce` write the contents of `part` on another thread, and returns at once. It must not throw, or need
  // anything that a reader of this memory may hold. False, with nothing done, where the system does not allow this.
  bool fill_later(std::span<char> part, std::function<void(char*)> produce);

 private:
  std::span<char> pages_;
  // Keeps the end of one fill from undoing the start of the next.
  std::mutex mutex_;
};

}  // namespace systolic
