#include "exec/dump.h"

#include <unistd.h>

#include <fstream>

#include "base/error.h"

namespace systolic::exec {

void Dump::set_directory(std::filesystem::path directory) {
  const std::scoped_lock lock(mutex_);
  directory_ = std::move(directory);
}

void Dump::write(std::string_view stablehlo) {
  const std::scoped_lock lock(mutex_);
  if (directory_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(directory_, ignored);
  std::string number = std::to_string(count_++);
  number.insert(0, 4 - std::min<size_t>(number.size(), 4), '0');
  std::ofstream file(directory_ / text(getpid(), "-", number, ".mlir"));
  if (file << stablehlo << std::flush) return;
  notify(text("cannot write to TORCH_TPU_DUMP=", directory_.string(), ", so programs are not dumped"));
  directory_.clear();
}

}  // namespace systolic::exec
