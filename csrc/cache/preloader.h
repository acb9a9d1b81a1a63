// A command that is run again mostly wants the same programs in the same order, and loading one can take seconds. So
// they are loaded in the background while the process builds its model, records and computes.
//
// It is only ever a guess. What goes wrong here is left for the Slot to find and report.
#pragma once

#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <set>

#include "cache/folder.h"
#include "pjrt/client.h"

namespace systolic::cache {

struct Preloaded {
  std::string entry;
  // Whoever takes it must confirm that it is the key that they want.
  std::string key;
  std::shared_ptr<pjrt::Executable> executable;
};

class Preloader {
 public:
  // Only entries whose key starts with `machine` are loaded. Raises if the folder cannot be used.
  Preloader(const pjrt::Client& client, const std::string& folder, std::string machine, std::string_view command);
  Preloader(const Preloader&) = delete;
  Preloader& operator=(const Preloader&) = delete;
  ~Preloader() { finish(); }

  void start();
  // Waits if the entry is being loaded, and gives nothing if it has not been begun. Asking for one that was not
  // expected shows that this run is different, and ends the preloading.
  Preloaded take(const std::string& name);
  // For the command's next run.
  void note_use(const std::string& name);
  // Drops what was not taken, and waits for the entries that are being loaded.
  void finish();

 private:
  void load_in_order();
  Preloaded load(const std::string& name) const;
  bool is_far_ahead() const;
  void give_up();

  const pjrt::Client& client_;
  const Folder folder_;
  const std::string machine_;
  const std::string command_;
  const std::vector<std::string> used_last_time_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> used_;
  std::vector<std::string> expected_;
  std::set<std::string> loading_;
  std::map<std::string, Preloaded> ready_;
  bool has_given_up_ = false;
  std::vector<std::shared_future<void>> threads_;
};

}  // namespace systolic::cache
