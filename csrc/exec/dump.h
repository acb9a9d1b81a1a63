#pragma once

#include <filesystem>
#include <mutex>

namespace systolic::exec {

// TORCH_TPU_DUMP: writes each program to a file as it is compiled. Safe to use from any thread.
class Dump {
 public:
  // Empty for none.
  void set_directory(std::filesystem::path directory);
  void write(std::string_view stablehlo);

 private:
  std::mutex mutex_;
  std::filesystem::path directory_;
  int count_ = 0;
};

}  // namespace systolic::exec
