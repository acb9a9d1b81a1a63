#include "pjrt/large_blocks.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <mutex>

namespace systolic::pjrt {
namespace {

// Smaller blocks come from malloc's own heap, whose pages stay mapped.
constexpr size_t kLeastBytes = size_t{16} << 20;
constexpr size_t kMostSpareBytes = size_t{1} << 30;
constexpr size_t kHugePage = size_t{2} << 20;

struct Spares {
  std::mutex mutex;
  std::deque<void*> oldest_first;
  size_t bytes = 0;

  void* take(const std::deque<void*>::iterator& which) {
    void* block = *which;
    bytes -= malloc_usable_size(block);
    oldest_first.erase(which);
    return block;
  }

  void shrink_to(size_t limit) {
    while (bytes > limit) std::free(take(oldest_first.begin()));
  }
};

// Never destroyed: the plugin's threads free memory until the very end of the process.
Spares& spares() {
  static auto* all = new Spares;
  return *all;
}

// Nobody waits for the lock, which in a forked child may belong to a thread that does not exist.
std::unique_lock<std::mutex> try_lock() { return {spares().mutex, std::try_to_lock}; }

// If none fits, as many bytes are released, so that keeping blocks does not raise the peak.
void* take_spare(size_t bytes) {
  const auto lock = try_lock();
  if (!lock) return nullptr;
  Spares& all = spares();
  const auto fit = std::ranges::find_if(all.oldest_first, [&](void* block) {
    const size_t size = malloc_usable_size(block);
    return bytes <= size && size - bytes <= bytes / 4;
  });
  if (fit != all.oldest_first.end()) return all.take(fit);
  all.shrink_to(all.bytes - std::min(all.bytes, bytes));
  return nullptr;
}

}  // namespace

int allocate_block(void** block, size_t alignment, size_t bytes) {
  if (bytes < kLeastBytes || alignment > kHugePage) return posix_memalign(block, alignment, bytes);
  *block = take_spare(bytes);
  if (*block != nullptr) return 0;
  const int status = posix_memalign(block, kHugePage, bytes);
  if (status == 0) madvise(*block, bytes, MADV_HUGEPAGE);
  return status;
}

void free_block(void* block) {
  const size_t bytes = reinterpret_cast<uintptr_t>(block) % kHugePage == 0 ? malloc_usable_size(block) : 0;
  if (bytes < kLeastBytes || bytes > kMostSpareBytes) return std::free(block);
  const auto lock = try_lock();
  if (!lock) return std::free(block);
  spares().shrink_to(kMostSpareBytes - bytes);
  spares().oldest_first.push_back(block);
  spares().bytes += bytes;
}

bool can_allocate(size_t bytes) {
  if (bytes < kLeastBytes) return true;
  // Untouched pages cost nothing, and Linux applies the same limits as it will to the real request.
  const auto is_granted = [size = bytes + kLeastBytes] {
    void* probe = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return probe != MAP_FAILED && munmap(probe, size) == 0;
  };
  if (is_granted()) return true;
  release_spare_blocks();
  return is_granted();
}

size_t spare_block_bytes() { return try_lock() ? spares().bytes : 0; }

void release_spare_blocks() {
  if (const auto lock = try_lock()) spares().shrink_to(0);
}

}  // namespace systolic::pjrt
