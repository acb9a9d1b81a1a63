#include "torch/device/origins.h"

#include <ATen/SequenceNumber.h>

#include <deque>

#include "runtime/trace_scope.h"
#include "torch/device/versions.h"
#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

namespace py = pybind11;
using runtime::Lock;

constexpr size_t kRememberedForwardOps = 1 << 18;
constexpr size_t kRememberedScopeBytes = 4 << 20;

std::atomic<bool> finds_lines = false;
// Its `name` is not used. It has a file while the ops of a compiled graph are run, which have no frame of their own.
thread_local Origin context;

// Path prefixes, each with whether what lies under it is the user's code. The first that matches counts.
using Folders = std::vector<std::pair<std::string, bool>>;

// The GIL guards it.
Folders& folders() {
  static auto* all = new Folders;
  return *all;
}

bool is_users(std::string_view file) {
  const auto match = std::ranges::find_if(folders(), [&](const auto& one) { return file.starts_with(one.first); });
  return match == folders().end() || match->second;
}

// The innermost frame of this thread that runs the user's code. Needs the GIL.
std::pair<std::string, int> users_line() {
  const auto own = [](auto* object) { return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object)); };
  for (py::object held = own(PyThreadState_GetFrame(PyThreadState_Get())); held;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const py::object code = own(PyFrame_GetCode(frame));
    const py::object path = own(PyUnicode_EncodeFSDefault(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename));
    if (!path) PyErr_Clear();
    const char* file = path ? PyBytes_AS_STRING(path.ptr()) : "";
    if (is_users(file)) return {file, std::max(PyFrame_GetLineNumber(frame), 0)};
    held = own(PyFrame_GetBack(frame));
  }
  return {};
}

// The origins of forward ops, for their backward ops. Each thread numbers its autograd nodes, and makes a node just
// before it runs the op, so the op is the first to find the thread's next number above the node's. Needs the Lock.
class ForwardOrigins {
 public:
  void note(const OriginRef& origin) {
    const Moment now{at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
    if (!origins_.try_emplace(now, origin).second) return;
    const std::string* scope = origin ? origin->scope.get() : nullptr;
    const size_t bytes = scope != nullptr && std::exchange(latest_scope_, scope) != scope ? scope->size() : 0;
    oldest_first_.emplace_back(now, bytes);
    scope_bytes_ += bytes;
    while (oldest_first_.size() > kRememberedForwardOps || scope_bytes_ > kRememberedScopeBytes) {
      origins_.erase(oldest_first_.front().first);
      scope_bytes_ -= oldest_first_.front().second;
      oldest_first_.pop_front();
    }
  }

  // A view records no op, so its node gets the origin of the op that came next.
  OriginRef find(const torch::autograd::Node& node) const {
    const auto next = origins_.upper_bound({node.thread_id(), node.sequence_nr()});
    return next != origins_.end() && next->first.first == node.thread_id() ? next->second : nullptr;
  }

 private:
  // A thread, and the number of its next node.
  using Moment = std::pair<uint64_t, uint64_t>;
  std::map<Moment, OriginRef> origins_;
  // Each with the size of its scope's name, unless the one before has that too.
  std::deque<std::pair<Moment, size_t>> oldest_first_;
  size_t scope_bytes_ = 0;
  const std::string* latest_scope_ = nullptr;
};

ForwardOrigins& forward_origins() {
  static auto* all = new ForwardOrigins;
  return *all;
}

void find_origins(bool of_scopes, bool of_lines) {
  const Lock lock;
  // Nothing is known of the nodes that were made before now.
  if (!OpLock::finds_origins) forward_origins().note(nullptr);
  finds_lines = of_lines;
  OpLock::finds_origins = of_scopes || of_lines;
}

const Bindings origins{[](py::module_& module) {
  module.def("set_code_folders", [](const Folders& all) { folders() = all; });
  module.def("users_line", [] {
    const auto [file, line] = users_line();
    return py::make_tuple(py::bytes(file), line);
  });
  module.def("find_origins", &find_origins, WithoutGil());
  module.def("set_scope", [](const std::string& scope) {
    const auto outer =
        std::exchange(context.scope, scope.empty() ? nullptr : std::make_shared<const std::string>(scope));
    return py::bytes(outer ? *outer : "");
  });
  module.def("set_line", [](const std::string& file, int line) {
    return py::make_tuple(py::bytes(std::exchange(context.file, file)), std::exchange(context.line, line));
  });
}};

}  // namespace

OriginRef OpLock::find(std::string_view op) {
  Origin origin = context;
  // Our own ops are named by their whole schemas.
  op = op.substr(0, op.find('('));
  origin.name = op;
  if (finds_lines && origin.file.empty() && Py_IsInitialized() != 0) {
    const py::gil_scoped_acquire gil;
    std::tie(origin.file, origin.line) = users_line();
  }
  // To autograd a compiled graph is one op, which is recorded once the graph has been traced.
  const bool is_traced = runtime::TraceScope::current() != nullptr;
  const auto node = torch::autograd::get_current_node();
  if (node) origin.name = text(node->name(), "/", op);
  const Lock lock;
  if (const OriginRef forward = node && !is_traced ? forward_origins().find(*node) : nullptr) {
    if (forward->scope) origin.scope = forward->scope;
    if (!forward->file.empty()) std::tie(origin.file, origin.line) = std::tie(forward->file, forward->line);
  }
  OriginRef found = origin.scope || !origin.file.empty() ? std::make_shared<const Origin>(std::move(origin)) : nullptr;
  if (!is_traced) forward_origins().note(found);
  return found;
}

}  // namespace systolic::glue
