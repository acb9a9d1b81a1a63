// The one path into a PJRT plugin.
#pragma once

#include <pjrt_c_api.h>

#include <cstddef>
#include <optional>
#include <string>

#include "base/error.h"

namespace systolic::pjrt {

// A plugin is never unloaded, since XLA's threads outlive any point at which that could be done.
class Plugin {
 public:
  // Opens the library and initialises it.
  explicit Plugin(const std::string& path);

  const PJRT_Api& api() const { return *api_; }

  // Use PJRT_CALL.
  template <class Args>
  Args call(PJRT_Error* (*PJRT_Api::*function)(Args*), size_t offset, const char* name, Args args) const {
    check(offset < api_->struct_size && api_->*function != nullptr, "the PJRT plugin has no ", name);
    raise_if((api_->*function)(&args));
    return args;
  }

  // Use PJRT_CALL_IF_IMPLEMENTED.
  template <class Args>
  std::optional<Args> call_if_implemented(PJRT_Error* (*PJRT_Api::*function)(Args*), size_t offset, Args args) const {
    if (offset >= api_->struct_size || api_->*function == nullptr) return std::nullopt;
    PJRT_Error* error = (api_->*function)(&args);
    if (error == nullptr) return args;
    if (code_of(error) != PJRT_Error_Code_UNIMPLEMENTED) raise_if(error);
    free(error);
    return std::nullopt;
  }

  // Frees the error and throws it. Running out of memory keeps its kind.
  void raise_if(PJRT_Error* error) const;
  void free(PJRT_Error* error) const;

 private:
  PJRT_Error_Code code_of(PJRT_Error* error) const;

  const PJRT_Api* api_ = nullptr;
};

// Calls `function` with a zeroed argument struct of the right size that has the given fields set, and returns the
// struct: PJRT_CALL(plugin, PJRT_Client_PlatformName, .client = raw).platform_name
#define PJRT_CALL(plugin, function, ...)                                      \
  (plugin).call(&PJRT_Api::function, offsetof(PJRT_Api, function), #function, \
                function##_Args{.struct_size = function##_Args_STRUCT_SIZE, __VA_ARGS__})

// The same for a function that a plugin need not have. It gives nothing then, and any other failure still raises.
#define PJRT_CALL_IF_IMPLEMENTED(plugin, function, ...)                           \
  (plugin).call_if_implemented(&PJRT_Api::function, offsetof(PJRT_Api, function), \
                               function##_Args{.struct_size = function##_Args_STRUCT_SIZE, __VA_ARGS__})

// The same for destructors, which must not throw.
#define PJRT_CALL_OR_WARN(plugin, function, ...) \
  try {                                          \
    PJRT_CALL(plugin, function, __VA_ARGS__);    \
  } catch (const std::exception& error) {        \
    ::systolic::notify(error.what());            \
  }

// The result points into `text`.
PJRT_Program mlir_program(std::string_view text);

// In a forked child the plugin's threads are gone and its locks may be held, so handles are leaked there, not freed.
bool is_forked_child();

}  // namespace systolic::pjrt
