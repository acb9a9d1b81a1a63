#include "cache/shared_tier.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"

namespace systolic::cache {
namespace {

constexpr std::string_view kEnded = "the process that talks to it has ended";

}  // namespace

SharedTier::Reply SharedTier::fetch(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  send(text("fetch ", name, " 0\n"));
  std::string entry = receive_part();
  return {entry.empty() ? std::nullopt : std::optional(std::move(entry)), receive_part()};
}

void SharedTier::store(std::string_view name, std::string_view entry, bool replaces) {
  const std::scoped_lock lock(mutex_);
  send(text(replaces ? "replace " : "add ", name, " ", entry.size(), "\n"));
  send(entry);
}

std::string SharedTier::finish() {
  // A request that is under way by now was interrupted.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return {};
  send("finish - 0\n");
  return receive_part();
}

void SharedTier::send(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::send(socket_.descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
    check(count > 0, kEnded);
    bytes.remove_prefix(count);
  }
}

std::string SharedTier::receive(size_t count) const {
  std::string bytes(count, '\0');
  for (size_t done = 0; done < count;) {
    const ssize_t got = TEMP_FAILURE_RETRY(recv(socket_.descriptor(), bytes.data() + done, count - done, 0));
    check(got > 0, kEnded);
    done += got;
  }
  return bytes;
}

std::string SharedTier::receive_part() const { return receive(std::stoull(receive(16), nullptr, 16)); }

}  // namespace systolic::cache
