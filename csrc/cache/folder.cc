#include "cache/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <condition_variable>
#include <filesystem>
#include <random>
#include <sstream>

#include "base/digest.h"
#include "base/error.h"

namespace systolic::cache {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kEntrySuffix = ".executable";
constexpr std::string_view kPartSuffix = ".part";
constexpr const char* kLedger = "total-size";
constexpr size_t kNameLength = 16;
constexpr const char* kNameLetters = "0123456789abcdef";
constexpr auto kHeartbeat = 500ms;
// A lock's holder that has not touched the file for this long is taken to be suspended.
constexpr auto kLongestSilence = 5s;

double changed_at(const struct stat& status) {
  return static_cast<double>(status.st_mtim.tv_sec) + 1e-9 * static_cast<double>(status.st_mtim.tv_nsec);
}

// False if the lock is not to be had.
bool lock(const File& file) {
  double last_change = 0;
  auto heard = std::chrono::steady_clock::now();
  while (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return false;
    const double change = changed_at(file.status());
    if (std::exchange(last_change, change) != change) heard = std::chrono::steady_clock::now();
    if (std::chrono::steady_clock::now() - heard > kLongestSilence) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

// Closing is not enough, since a forked child may have the file open too.
void unlock(const File& file) { flock(file.descriptor(), LOCK_UN); }

void create_private(const std::filesystem::path& path) {
  if (mkdir(path.c_str(), 0700) == 0 || errno == EEXIST) return;
  check_call(errno == ENOENT && path.has_relative_path());
  create_private(path.parent_path());
  check_call(mkdir(path.c_str(), 0700) == 0 || errno == EEXIST);
}

bool is_owner_trusted(const struct stat& status) { return status.st_uid == geteuid() || status.st_uid == 0; }

bool can_others_write(const struct stat& status) { return (status.st_mode & (S_IWGRP | S_IWOTH)) != 0; }

struct Listed {
  std::string file_name;
  int64_t bytes;
  double used;
};

// Our files of one kind, those used longest ago first.
std::vector<Listed> list(const File& directory, std::string_view suffix) {
  const auto close_listing = [](DIR* listing) { closedir(listing); };
  const std::unique_ptr<DIR, decltype(close_listing)> listing(
      fdopendir(openat(directory.descriptor(), ".", O_RDONLY | O_CLOEXEC)));
  check_call(listing != nullptr);
  std::vector<Listed> found;
  while (const dirent* item = readdir(listing.get())) {
    const std::string_view name = item->d_name;
    struct stat status{};
    if (name.ends_with(suffix) && name.find_first_not_of(kNameLetters) == kNameLength &&
        fstatat(directory.descriptor(), item->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
      found.push_back({item->d_name, status.st_size, changed_at(status)});
    }
  }
  std::ranges::sort(found, {}, &Listed::used);
  return found;
}

int64_t total_bytes(const std::vector<Listed>& files) {
  int64_t total = 0;
  for (const Listed& file : files) total += file.bytes;
  return total;
}

std::string order_file_name(std::string_view command) { return hex_digest(command).substr(0, 2) + ".order"; }

}  // namespace

Folder::Folder(const std::string& path) {
  create_private(path);
  directory_ = File(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  check_call(directory_.is_open());
  const struct stat status = directory_.status();
  constexpr std::string_view kWhy = ", and its entries are machine code that this process would run. ";
  constexpr std::string_view kShare = ", or name it in TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT if you trust them";
  check(is_owner_trusted(status), "it belongs to another user", kWhy, "Choose a folder of your own", kShare);
  check(!can_others_write(status), "other users can write to it", kWhy, "Make it private with `chmod 700`", kShare);
}

File Folder::open(const std::string& file_name, int flags) const {
  return File(openat(directory_.descriptor(), file_name.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600));
}

std::optional<std::string> Folder::read(const std::string& name) const {
  const File file = open(text(name, kEntrySuffix), O_RDONLY);
  if (!file.is_open()) return std::nullopt;
  // It may have been put there before the folder was made private.
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode) || !is_owner_trusted(status)) return std::nullopt;
  file.touch();
  return file.contents();
}

Usage Folder::usage() const {
  const std::vector<Listed> entries = list(directory_, kEntrySuffix);
  return {std::ssize(entries), total_bytes(entries)};
}

Usage Folder::prune(int64_t most_bytes, double most_idle_seconds) const {
  const auto remove = [&](const Listed& file) {
    check_call(unlinkat(directory_.descriptor(), file.file_name.c_str(), 0) == 0 || errno == ENOENT);
  };
  for (const Listed& part : list(directory_, kPartSuffix)) {
    const File file = open(part.file_name, O_RDWR);
    if (flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0) remove(part);
  }
  const std::vector<Listed> entries = list(directory_, kEntrySuffix);
  const int64_t total = total_bytes(entries);
  const double now = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  Usage removed;
  for (const Listed& entry : entries) {
    if (most_bytes > 0 && total - removed.bytes <= most_bytes && now - entry.used <= most_idle_seconds) break;
    remove(entry);
    ++removed.entries;
    removed.bytes += entry.bytes;
  }
  return removed;
}

void Folder::note_growth(int64_t bytes, int64_t most_bytes) const {
  const File ledger = open(kLedger, O_RDWR | O_CREAT);
  check_call(ledger.is_open());
  // Without the lock an update may be lost, which only delays the next pruning.
  lock(ledger);
  const std::string digits = ledger.contents();
  int64_t total = -1;
  std::from_chars(digits.data(), digits.data() + digits.size(), total);
  total = 0 <= total && total <= most_bytes - bytes ? total + bytes : usage().bytes;
  // Making room for many entries at once keeps listing rare.
  if (total > most_bytes - most_bytes / 16) total -= prune(std::max(bytes, most_bytes - most_bytes / 8)).bytes;
  ledger.replace_contents(text(total, "\n"));
  unlock(ledger);
}

std::vector<std::string> Folder::read_order(std::string_view command) const noexcept try {
  std::istringstream words(open(order_file_name(command), O_RDONLY).contents());
  std::string word;
  if (!(words >> word) || word != hex_digest(command)) return {};
  std::vector<std::string> names;
  while (words >> word && word.size() == kNameLength && word.find_first_not_of(kNameLetters) == std::string::npos) {
    names.push_back(word);
  }
  return names;
} catch (const std::exception&) {
  return {};
}

void Folder::write_order(std::string_view command, const std::vector<std::string>& names) const noexcept try {
  std::string lines = hex_digest(command) + "\n";
  for (const std::string& name : names) lines += name + "\n";
  open(order_file_name(command), O_WRONLY | O_CREAT).replace_contents(lines);
} catch (const std::exception&) {
  return;
}

Claim::Claim(const Folder& folder, std::string name)
    : folder_(folder), name_(std::move(name)), part_name_(text(name_, kPartSuffix)) {
  // Once the lock is ours, the file may have become the entry, or been pruned.
  do {
    part_ = folder_.open(part_name_, O_RDWR | O_CREAT);
    check_call(part_.is_open());
    if (lock(part_)) continue;
    part_name_ = text(name_, "-", std::random_device()(), kPartSuffix);
    part_ = folder_.open(part_name_, O_RDWR | O_CREAT | O_EXCL);
    check_call(part_.is_open());
    lock(part_);
  } while (!is_still_named());
  heartbeat_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock held(mutex);
    while (!stop.stop_requested()) {
      part_.touch();
      std::condition_variable_any().wait_for(held, stop, kHeartbeat, [] { return false; });
    }
  });
}

Claim::~Claim() {
  if (is_still_named()) unlinkat(folder_.directory_.descriptor(), part_name_.c_str(), 0);
  unlock(part_);
}

bool Claim::is_still_named() const {
  struct stat named{};
  struct stat held{};
  return fstatat(folder_.directory_.descriptor(), part_name_.c_str(), &named, AT_SYMLINK_NOFOLLOW) == 0 &&
         fstat(part_.descriptor(), &held) == 0 && named.st_ino == held.st_ino;
}

// There is no fsync: an entry that a power cut tears fails its checksum.
void Claim::publish(std::string_view entry) {
  part_.replace_contents(entry);
  const int directory = folder_.directory_.descriptor();
  const bool renamed = renameat(directory, part_name_.c_str(), directory, text(name_, kEntrySuffix).c_str()) == 0;
  // Deleting the folder meanwhile is a fair way to clear it.
  check_call(renamed || errno == ENOENT);
}

}  // namespace systolic::cache
