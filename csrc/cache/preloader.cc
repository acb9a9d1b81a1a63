#include "cache/preloader.h"

#include <algorithm>

#include "base/error.h"
#include "base/mappings.h"
#include "base/waiting.h"
#include "cache/entry.h"

namespace systolic::cache {
namespace {

constexpr size_t kMostEntries = 64;
// The second step's program is then loaded while the first step waits for its own, not while it computes.
constexpr size_t kThreads = 2;
// What a wrong guess can waste, besides one more entry for each thread.
constexpr size_t kMostBytesAhead = 16 << 20;

// The CPU plugin aborts if Linux refuses it a mapping, and nothing is dropped to make room for a guess. An entry has
// kilobytes for each of its kernels' three mappings.
bool has_mappings_for(std::string_view entry) {
  constexpr int64_t kReserve = 1 << 15;
  return spare_mappings() > kReserve + std::ssize(entry) / 512;
}

}  // namespace

Preloader::Preloader(const pjrt::Client& client, const std::string& folder, std::string machine,
                     std::string_view command)
    : client_(client),
      folder_(folder),
      machine_(std::move(machine)),
      command_(text(machine_, command)),
      used_last_time_(folder_.read_order(command_)),
      expected_(used_last_time_) {}

void Preloader::start() {
  while (threads_.size() < std::min(kThreads, used_last_time_.size())) {
    threads_.push_back(run_in_background([this] { load_in_order(); }));
  }
}

Preloaded Preloader::take(const std::string& name) {
  std::unique_lock held(mutex_);
  changed_.wait(held, [&] { return !loading_.contains(name); });
  auto found = ready_.extract(name);
  if (!found && std::erase(expected_, name) == 0) give_up();
  changed_.notify_all();
  return found ? std::move(found.mapped()) : Preloaded();
}

void Preloader::note_use(const std::string& name) {
  const std::scoped_lock held(mutex_);
  if (used_.size() == kMostEntries || std::ranges::find(used_, name) != used_.end()) return;
  used_.push_back(name);
  const bool is_as_before = std::ranges::mismatch(used_, used_last_time_).in1 == used_.end();
  if (!is_as_before) folder_.write_order(command_, used_);
}

void Preloader::finish() {
  {
    const std::scoped_lock held(mutex_);
    give_up();
  }
  changed_.notify_all();
  for (const auto& thread : threads_) thread.wait();
}

void Preloader::load_in_order() {
  std::unique_lock held(mutex_);
  while (true) {
    changed_.wait(held, [&] { return !is_far_ahead(); });
    if (expected_.empty()) return;
    const std::string name = expected_.front();
    std::erase(expected_, name);
    loading_.insert(name);
    held.unlock();
    Preloaded loaded = load(name);
    held.lock();
    if (!has_given_up_) ready_[name] = std::move(loaded);
    loading_.erase(name);
    changed_.notify_all();
  }
}

Preloaded Preloader::load(const std::string& name) const try {
  std::optional<std::string> bytes = folder_.read(name);
  const std::optional<Entry> entry = bytes ? decode_entry(*bytes) : std::nullopt;
  if (!bytes || !entry || !entry->key.starts_with(machine_)) return {};
  if (client_.platform() == "cpu" && !has_mappings_for(*bytes)) return {};
  Preloaded loaded{.key = std::string(entry->key), .executable = client_.load(entry->executable)};
  loaded.entry = std::move(*bytes);
  return loaded;
} catch (const std::exception&) {
  return {};
}

bool Preloader::is_far_ahead() const {
  size_t bytes = 0;
  for (const auto& [name, loaded] : ready_) bytes += loaded.entry.size();
  return bytes > kMostBytesAhead;
}

void Preloader::give_up() {
  has_given_up_ = true;
  expected_.clear();
  ready_.clear();
}

}  // namespace systolic::cache
