#include "cache/file.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace systolic::cache {

File::~File() {
  if (is_open()) close(descriptor_);
}

struct stat File::status() const {
  struct stat found{};
  check_call(fstat(descriptor_, &found) == 0);
  return found;
}

std::string File::contents() const {
  std::string bytes(status().st_size, '\0');
  for (off_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor_, bytes.data() + done, bytes.size() - done, done));
    check_call(count >= 0);
    if (count == 0) bytes.resize(done);
    done += count;
  }
  return bytes;
}

void File::replace_contents(std::string_view bytes) const {
  for (off_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count = TEMP_FAILURE_RETRY(pwrite(descriptor_, bytes.data() + done, bytes.size() - done, done));
    check_call(count >= 0);
    done += count;
  }
  check_call(ftruncate(descriptor_, std::ssize(bytes)) == 0);
}

void File::touch() const { futimens(descriptor_, nullptr); }

void check_call(bool succeeded) {
  if (!succeeded) fail(ErrorKind::runtime, std::generic_category().message(errno));
}

}  // namespace systolic::cache
