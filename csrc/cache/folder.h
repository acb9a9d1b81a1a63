// The cache's folder on this machine, which any number of processes may use at once. It holds
//   NAME.executable  an entry. It appears whole, by a rename, and its time of last change is that of its last use
//   NAME.part        an entry in the making, locked by the process that compiles it
//   NN.order         a hash of a command, and the entries that its last run used. Commands take turns in 256 files
//   total-size       at least the size of all entries, so that adding one need not list the others
// Other files are left alone. What fails raises, with the reason.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <thread>
#include <vector>

#include "cache/file.h"

namespace systolic::cache {

struct Usage {
  int64_t entries = 0;
  int64_t bytes = 0;
};

class Folder {
 public:
  // Creates it private if it is missing, and refuses one that another user can write. It is held open from then on,
  // so that nobody can put another in its place.
  explicit Folder(const std::string& path);

  std::optional<std::string> read(const std::string& name) const;
  Usage usage() const;
  // Removes the entries that were used longest ago, and what dead writers left behind. Returns what it removed.
  Usage prune(int64_t most_bytes, double most_idle_seconds = std::numeric_limits<double>::infinity()) const;
  // Accounts for a new entry, and prunes if the folder has outgrown its bound.
  void note_growth(int64_t bytes, int64_t most_bytes) const;

  // The names of the entries that a command used, in order. They are a hint, so a failure only loses them.
  std::vector<std::string> read_order(std::string_view command) const noexcept;
  void write_order(std::string_view command, const std::vector<std::string>& names) const noexcept;

 private:
  friend class Claim;
  File open(const std::string& file_name, int flags) const;

  File directory_;
};

// The right to write one entry. Whoever else wants it waits, so that processes which miss together compile once.
class Claim {
 public:
  // Waits for the holder to finish or die. If that is suspended, or the file system has no locks, it goes ahead.
  Claim(const Folder& folder, std::string name);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  void publish(std::string_view entry);

 private:
  bool is_still_named() const;

  const Folder& folder_;
  std::string name_;
  std::string part_name_;
  File part_;
  std::jthread heartbeat_;
};

}  // namespace systolic::cache
