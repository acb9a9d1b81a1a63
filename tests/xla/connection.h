// The worker process of the gate's plugin, and the socket pair that leads to it. worker.py has the messages' form.
#pragma once

#include <dlfcn.h>
#include <pjrt_c_api.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

struct PJRT_Error {
  PJRT_Error_Code code;
  std::string message;
};

namespace gate {

using Integers = std::vector<int64_t>;

inline std::string_view packed(std::span<const int64_t> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}
inline std::string_view packed(const int64_t& value) { return packed({&value, 1}); }

inline Integers integers(std::string_view bytes) {
  Integers values(bytes.size() / sizeof(int64_t));
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

// It serves one request at a time, and throws a PJRT_Error if that fails.
class Connection {
 public:
  // install.py puts the worker and its Python beside this library.
  Connection() {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(code_named), &self);
    const std::string library = self.dli_fname;
    const std::string folder = library.substr(0, library.rfind('/'));
    std::string words[] = {folder + "/venv/bin/python", "-I", folder + "/worker.py", std::to_string(getpid())};
    char* command[] = {words[0].data(), words[1].data(), words[2].data(), words[3].data(), nullptr};
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) fail("has no socket", errno);
    socket_ = ends[0];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    const int status = posix_spawn(&worker_, command[0], &actions, nullptr, command, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (status == 0) return;
    close(socket_);
    fail("needs " + words[0] + ", which `make xla-plugin` installs", status);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    shutdown(socket_, SHUT_RDWR);
    close(socket_);
    if (ending_.empty()) waitpid(worker_, nullptr, 0);
  }

  // The worker hears of it with the next request, so that a destructor never waits for a compile.
  void free(int64_t handle) {
    const std::scoped_lock lock(freed_mutex_);
    freed_.push_back(handle);
  }

  // `request` is a method of the worker, and its arguments.
  std::vector<std::string> ask(std::vector<std::string_view> request) {
    const std::scoped_lock lock(mutex_);
    const Integers freed = take_freed();
    request.insert(request.begin(), packed(freed));
    Integers sizes{std::ssize(request)};
    for (const std::string_view part : request) sizes.push_back(std::ssize(part));
    write(packed(sizes));
    for (const std::string_view part : request) write(part);

    const int64_t count = integers(read(sizeof(int64_t)))[0];
    std::vector<std::string> reply;
    for (const int64_t size : integers(read(count * sizeof(int64_t)))) reply.push_back(read(size));
    if (reply[0] != "OK") throw PJRT_Error{code_named(reply[0]), reply[1]};
    reply.erase(reply.begin());
    return reply;
  }

 private:
  static PJRT_Error_Code code_named(std::string_view name) {
    if (name == "RESOURCE_EXHAUSTED") return PJRT_Error_Code_RESOURCE_EXHAUSTED;
    if (name == "INVALID_ARGUMENT") return PJRT_Error_Code_INVALID_ARGUMENT;
    if (name == "UNIMPLEMENTED") return PJRT_Error_Code_UNIMPLEMENTED;
    return name == "INTERNAL" ? PJRT_Error_Code_INTERNAL : PJRT_Error_Code_UNKNOWN;
  }

  [[noreturn]] static void fail(const std::string& what, int number) {
    throw PJRT_Error{PJRT_Error_Code_UNAVAILABLE, "the gate's worker " + what + ": " + std::strerror(number)};
  }

  [[noreturn]] void fail_as_ended() {
    if (int status = 0; ending_.empty()) {
      waitpid(worker_, &status, 0);
      ending_ = WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "status " + std::to_string(WEXITSTATUS(status));
    }
    throw PJRT_Error{PJRT_Error_Code_UNAVAILABLE, "the gate's worker, which holds XLA, has ended: " + ending_};
  }

  Integers take_freed() {
    const std::scoped_lock lock(freed_mutex_);
    return std::exchange(freed_, {});
  }

  void write(std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t count = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (count < 0 && errno != EINTR) fail_as_ended();
      if (count > 0) bytes.remove_prefix(count);
    }
  }

  std::string read(size_t size) {
    std::string bytes(size, '\0');
    for (size_t done = 0; done < size;) {
      const ssize_t count = recv(socket_, &bytes[done], size - done, 0);
      if (count == 0 || (count < 0 && errno != EINTR)) fail_as_ended();
      if (count > 0) done += count;
    }
    return bytes;
  }

  std::mutex mutex_;
  int socket_ = -1;
  pid_t worker_ = 0;
  // How the worker ended, once it has.
  std::string ending_;
  std::mutex freed_mutex_;
  Integers freed_;
};

}  // namespace gate
