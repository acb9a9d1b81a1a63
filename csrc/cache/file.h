#pragma once

#include <sys/stat.h>

#include <string>
#include <string_view>
#include <utility>

namespace systolic::cache {

// An owned file descriptor. What fails raises, with the system's reason.
class File {
 public:
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  struct stat status() const;
  std::string contents() const;
  void replace_contents(std::string_view bytes) const;
  // Sets the time of last change to now, if it can.
  void touch() const;

 private:
  int descriptor_;
};

// Raises errno's description unless the system call succeeded.
void check_call(bool succeeded);

}  // namespace systolic::cache
