#pragma once

#include <string_view>

#include "base/error.h"

namespace systolic::glue {

// Throws the c10 exception that Python sees as the error's kind, with the op's name in front if there is one.
[[noreturn]] void raise_in_torch(const Error& error, std::string_view op = {});

// Throws the exception that Python has set. Needs the GIL.
[[noreturn]] void throw_python_error();

// Every way from PyTorch into the core goes through this.
template <class Body>
decltype(auto) translating_errors(std::string_view op, Body&& body) {
  try {
    return body();
  } catch (const Error& error) {
    raise_in_torch(error, op);
  }
}

}  // namespace systolic::glue
