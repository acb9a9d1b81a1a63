// The cache that outlives a process. Trouble with it costs a compile and at most one warning, never an error.
// Safe to use from any thread.
#pragma once

#include <atomic>

#include "cache/folder.h"
#include "cache/preloader.h"
#include "cache/shared_tier.h"
#include "pjrt/client.h"

namespace systolic::cache {

struct Configuration {
  // Empty for none.
  std::string folder;
  int64_t most_bytes = 0;
  // All that shapes an executable besides its program and options.
  std::string machine;
  // Null for none. Its name is for messages.
  std::shared_ptr<SharedTier> shared;
  std::string shared_name;
  // Null for none.
  std::shared_ptr<Preloader> preloader;
};

class Cache {
 public:
  // Until this is called nothing is kept.
  void configure(Configuration configuration);

  // Starts loading what `command` used the last time. The process must not exit before finish_preloading().
  void start_preloading(const pjrt::Client& client, std::string_view command);
  void finish_preloading() const;
  // Waits until the shared tier has what this process compiled.
  void finish_sharing() const;

 private:
  friend class Slot;
  std::shared_ptr<const Configuration> configuration_for(std::string_view options) const;

  std::atomic<std::shared_ptr<const Configuration>> configuration_ = std::make_shared<const Configuration>();
};

// One program's place in the cache.
class Slot {
 public:
  Slot(const Cache& cache, std::string_view options, std::string_view program);

  // Null on a miss, and then other processes that want the program wait for store() or the Slot's end.
  std::shared_ptr<pjrt::Executable> load(const pjrt::Client& client);
  bool was_shared() const { return was_shared_; }
  void store(const pjrt::Executable& executable);

 private:
  std::shared_ptr<pjrt::Executable> load_from_folder(const pjrt::Client& client);
  std::shared_ptr<pjrt::Executable> load_from_shared_tier(const pjrt::Client& client);
  std::shared_ptr<pjrt::Executable> load_entry(const pjrt::Client& client, const std::optional<std::string>& entry,
                                               std::string_view place) const;
  void note_use() const;
  void keep(std::string_view entry);
  void share(std::string_view entry, bool replaces) const;

  std::shared_ptr<const Configuration> configuration_;
  std::string key_;
  std::string name_;
  std::optional<Folder> folder_;
  std::optional<Claim> claim_;
  bool was_shared_ = false;
};

}  // namespace systolic::cache
