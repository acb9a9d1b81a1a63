// The entries that a team shares. Another process fetches and stores them, and this is its client;
// torch_systolic/_runtime/cache/shared_cache_worker.py.py gives the protocol. What fails raises, with the reason. Any
// thread may call it.
#pragma once

#include <mutex>
#include <optional>

#include "cache/file.h"

namespace systolic::cache {

class SharedTier {
 public:
  explicit SharedTier(File socket) : socket_(std::move(socket)) {}

  struct Reply {
    std::optional<std::string> entry;
    // What has gone wrong with any request so far, if anything.
    std::string trouble;
  };

  Reply fetch(std::string_view name);
  // Returns before the entry is stored. Unless it `replaces`, one that is there already stays.
  void store(std::string_view name, std::string_view entry, bool replaces);
  // Waits until all is stored, and returns the trouble.
  std::string finish();

 private:
  void send(std::string_view bytes) const;
  std::string receive(size_t count) const;
  std::string receive_part() const;

  std::mutex mutex_;
  File socket_;
};

}  // namespace systolic::cache
