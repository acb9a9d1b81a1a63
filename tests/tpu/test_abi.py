"""Every struct that the client sends is at least as large as libtpu needs.

Given a struct that is too small, a PJRT function does nothing but answer with the size that it wants.
"""

import pathlib
import re

import pytest

from tests.support import run_python
from torch_systolic._host import libtpu

SOURCES = "\n".join(path.read_text() for path in (pathlib.Path(__file__).parents[2] / "csrc").rglob("*.cc"))
CALLED = {
    *re.findall(r"PJRT_CALL\w*\([^;]*?,\s*(PJRT_\w+)", SOURCES),
    *(f"{handle}_Destroy" for handle in re.findall(r"SYSTOLIC_DESTROY\((PJRT_\w+)", SOURCES)),
    "PJRT_Error_GetCode",
}
# Tests never ask libtpu for a client, not even in a way that must fail.
CHECKED = sorted(CALLED - {"PJRT_Client_Create"})

PROBE = r"""
#include <dlfcn.h>
#include <pjrt_c_api.h>
#include <cstdio>

const PJRT_Api* api;

void report(const char* name, size_t size, PJRT_Error* error) {
  PJRT_Error_Message_Args text{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error, .message = ""};
  if (error != nullptr) api->PJRT_Error_Message(&text);
  std::printf("%s %zu %.*s\n", name, size, static_cast<int>(text.message_size), text.message);
}

#define PROBE(function) \
  { function##_Args args{}; report(#function "_Args", function##_Args_STRUCT_SIZE, api->function(&args)); }

extern "C" void probe(const char* path) {
  api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(dlopen(path, RTLD_LAZY), "GetPjrtApi"))();
  EACH_FUNCTION
  PJRT_ExecuteOptions options{};
  PJRT_LoadedExecutable_Execute_Args run{.struct_size = PJRT_LoadedExecutable_Execute_Args_STRUCT_SIZE,
                                         .options = &options};
  report("PJRT_ExecuteOptions", PJRT_ExecuteOptions_STRUCT_SIZE, api->PJRT_LoadedExecutable_Execute(&run));
  PJRT_Program program{};
  PJRT_Compile_Args compile{.struct_size = PJRT_Compile_Args_STRUCT_SIZE, .program = &program};
  report("PJRT_Program", PJRT_Program_STRUCT_SIZE, api->PJRT_Compile(&compile));
  std::fflush(stdout);
}
"""


@pytest.mark.libtpu
def test_libtpu_asks_for_no_larger_struct_than_we_send(build_library, tmp_path):
    source = tmp_path / "probe.cc"
    source.write_text(PROBE.replace("EACH_FUNCTION", " ".join(f"PROBE({function})" for function in CHECKED)))
    code = f"import ctypes; ctypes.CDLL({build_library(source)!r}).probe({libtpu.library_path().encode()!r})"
    answers = run_python(code, TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1", TPU_LOG_DIR="disabled").stdout
    sizes = re.findall(r"^(\w+) (\d+) Unexpected \w+ size: expected (?:at least )?(\d+)", answers, re.MULTILINE)
    assert len(CHECKED) > 25
    assert len(sizes) == len(CHECKED) + 2, answers
    assert [name for name, sent, needed in sizes if int(sent) < int(needed)] == []
