#pragma once

#include <atomic>
#include <cstdint>

namespace systolic::runtime {

// Counts threads from 1. Unlike std::thread::id, it is never given to a later thread.
inline uint64_t this_thread_id() {
  static std::atomic<uint64_t> count = 0;
  thread_local uint64_t id = 0;
  return id != 0 ? id : id = ++count;
}

}  // namespace systolic::runtime
