#include "pjrt/plugin.h"

#include <dlfcn.h>
#include <pthread.h>

#include <mutex>

#include "pjrt/out_of_memory.h"

namespace systolic::pjrt {
namespace {

// The oldest that XLA's own client accepts.
constexpr int kOldestMinorVersion = 29;

bool forked = false;

}  // namespace

Plugin::Plugin(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) fail(ErrorKind::runtime, "cannot load the PJRT plugin: ", dlerror());
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  check(get_api != nullptr, path, " is not a PJRT plugin: it has no GetPjrtApi");
  api_ = get_api();
  check(api_ != nullptr, path, " gave no PJRT API");
  const PJRT_Api_Version& version = api_->pjrt_api_version;
  check(version.major_version == PJRT_API_MAJOR && version.minor_version >= kOldestMinorVersion, path, " speaks PJRT ",
        version.major_version, ".", version.minor_version, "; install a plugin for ", PJRT_API_MAJOR, ".",
        kOldestMinorVersion, " or later");
  static std::once_flag watching;
  std::call_once(watching, [] { pthread_atfork(nullptr, nullptr, [] { forked = true; }); });
  PJRT_CALL(*this, PJRT_Plugin_Initialize);
}

void Plugin::raise_if(PJRT_Error* error) const {
  if (error == nullptr) return;
  PJRT_Error_Message_Args message{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Message(&message);
  const std::string copy(message.message, message.message_size);
  const PJRT_Error_Code code = code_of(error);
  free(error);
  // XLA's words for a struct that lacks fields which the plugin needs.
  if (copy.starts_with("Unexpected PJRT_") && copy.find(" size: expected") != std::string::npos) {
    const PJRT_Api_Version& theirs = api_->pjrt_api_version;
    fail(
        ErrorKind::runtime, "the plugin is too new for this torch-systolic: it speaks PJRT ", theirs.major_version, ".",
        theirs.minor_version, " and refuses a call of ", PJRT_API_MAJOR, ".", PJRT_API_MINOR,
        ". Install the pinned libtpu with `pip install \"torch-systolic[tpu]\"` and unset TPU_LIBRARY_PATH, or upgrade "
        "torch-systolic. The plugin says: ",
        copy);
  }
  // The CPU plugin passes a failed allocation on under another code.
  const bool lacks_memory =
      code == PJRT_Error_Code_RESOURCE_EXHAUSTED || copy.find("Out of memory") != std::string::npos;
  throw lacks_memory ? lack_of_memory(copy) : Error(ErrorKind::runtime, copy);
}

PJRT_Error_Code Plugin::code_of(PJRT_Error* error) const {
  PJRT_Error_GetCode_Args args{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error};
  PJRT_Error* failure = api_->PJRT_Error_GetCode(&args);
  if (failure == nullptr) return args.code;
  free(failure);
  return PJRT_Error_Code_UNKNOWN;
}

void Plugin::free(PJRT_Error* error) const {
  PJRT_Error_Destroy_Args destroy{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Destroy(&destroy);
}

PJRT_Program mlir_program(std::string_view text) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = const_cast<char*>(text.data()),
          .code_size = text.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

bool is_forked_child() { return forked; }

}  // namespace systolic::pjrt
