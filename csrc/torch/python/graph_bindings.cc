#include <torch/csrc/utils/pybind.h>

#include <bit>

#include "base/hash.h"
#include "base/lru.h"
#include "runtime/settings.h"
#include "torch/device/device.h"
#include "torch/dispatch/stack_call.h"
#include "torch/graph/graph.h"
#include "torch/graph/graph_control.h"
#include "torch/graph/scored_attention.h"
#include "torch/python/tensor_lists.h"

namespace systolic::glue {
namespace {

namespace py = pybind11;

// With dynamic shapes, each size that a graph meets is a trace.
constexpr size_t kTracesPerGraph = 256;

// The traces of one graph, by everything that lowering it depends on. The GIL guards it.
class GraphTraces {
 public:
  GraphTraces(c10::Device device, size_t op_count) : device_(device), op_count_(op_count) {}

  // None if there is no trace for such arguments yet.
  py::object call(const py::list& arguments) {
    const auto* found = traces_.find(signature_of(arguments));
    if (found == nullptr) return py::none();
    const std::shared_ptr<Trace> trace = *found;
    const Tensors inputs = tensors_among(arguments);
    Tensors outputs;
    {
      const py::gil_scoped_release without_gil;
      outputs = trace->graph->call(inputs);
    }
    py::list results = trace->fixed_results.attr("copy")();
    for (size_t i = 0; i < outputs.size(); ++i) results[trace->tensor_positions[i]] = wrapped(outputs[i]);
    return results;
  }

  // `function` takes the arguments as a list. Returns the positions of misplaced views, and keeps the trace if none.
  std::vector<size_t> trace(const py::list& arguments, const py::function& function) {
    auto trace = std::make_shared<Trace>();
    const auto run = [&](const Tensors& stand_ins) {
      py::list given;
      auto next = stand_ins.begin();
      for (const py::handle item : arguments) given.append(THPVariable_Check(item.ptr()) ? wrapped(*next++) : item);
      const py::list results = function(given);
      for (const py::handle item : results) {
        const bool is_tensor = THPVariable_Check(item.ptr());
        if (is_tensor) trace->tensor_positions.push_back(trace->fixed_results.size());
        trace->fixed_results.append(is_tensor ? py::handle(Py_None) : item);
      }
      return tensors_among(results);
    };
    const Tensors given = tensors_among(arguments);
    GraphRecording recording(tpu_of(device_), given, /*captures_state=*/false);
    Tensors results = run(recording.stand_ins());
    trace->graph.emplace(std::move(recording), given, std::move(results), op_count_);
    std::vector<size_t> misplaced;
    for (const size_t view : trace->graph->misplaced_views()) misplaced.push_back(trace->tensor_positions[view]);
    if (misplaced.empty()) traces_.put(signature_of(arguments), std::move(trace), kTracesPerGraph);
    return misplaced;
  }

 private:
  using Signature = std::vector<int64_t>;
  struct SignatureHash {
    size_t operator()(const Signature& words) const { return mix(0, words); }
  };
  struct Trace {
    std::optional<TracedGraph> graph;
    // Sizes and the like, with None where a tensor goes.
    py::list fixed_results;
    std::vector<size_t> tensor_positions;
  };

  Signature signature_of(const py::list& arguments) const {
    // Negative, so that no tensor's description starts like one.
    enum Kind : int8_t { kNone = -1, kFloat = -2, kInteger = -3 };
    Signature words{tpu_of(device_).index(), static_cast<int64_t>(current_precision()),
                    the_runtime().settings.check_indices ? 1 : 0, recording_features().bits(),
                    static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
    words.reserve(8 * arguments.size());
    for (const py::handle item : arguments) {
      if (THPVariable_Check(item.ptr())) {
        TracedGraph::describe(THPVariable_Unpack(item.ptr()), words);
      } else if (item.is_none()) {
        words.push_back(kNone);
      } else if (PyFloat_Check(item.ptr())) {
        words.insert(words.end(), {kFloat, std::bit_cast<int64_t>(item.cast<double>())});
      } else {
        words.insert(words.end(), {kInteger, item.cast<int64_t>()});
      }
    }
    return words;
  }

  c10::Device device_;
  size_t op_count_;
  Lru<Signature, std::shared_ptr<Trace>, SignatureHash> traces_;
};

const Bindings graphs{[](py::module_& module) {
  py::class_<GraphTraces>(module, "GraphTraces")
      .def(py::init<c10::Device, size_t>())
      .def("call", &GraphTraces::call)
      .def("trace", &GraphTraces::trace);
  module.def("export_function", [](const py::list& arguments, size_t weight_count, const py::function& function) {
    const ExportedFunction exported =
        export_function(tpu_of(kTpu), tensors_among(arguments), weight_count, of_tensors(function));
    return py::make_tuple(exported.stablehlo, wrapped(exported.constants), exported.overwritten);
  });
  module.def("traced_cond", [](const at::Tensor& predicate, const py::function& if_true, const py::function& if_false) {
    return wrapped(traced_cond(predicate, of_tensors(if_true), of_tensors(if_false)));
  });
  module.def("traced_while", [](const py::list& state, const py::function& body) {
    return wrapped(traced_while(tensors_among(state), of_tensors(body)));
  });
  module.def("traced_scan", [](const py::list& carried, const py::list& sequences, const py::function& step) {
    return wrapped(traced_scan(tensors_among(carried), tensors_among(sequences), of_tensors(step)));
  });
  module.def("scored_attention", [](const py::list& inputs, double scale, const py::function& visible_keys,
                                    const py::function& modify) {
    return wrapped(scored_attention(tensors_among(inputs), scale, {of_tensors(visible_keys), of_tensors(modify)}));
  });
  module.def("scored_attention_backward", [](const py::list& inputs, double scale, const py::function& visible_keys,
                                             const py::function& modify, const py::function& modify_backward) {
    return wrapped(scored_attention_backward(
        tensors_among(inputs), scale, {of_tensors(visible_keys), of_tensors(modify)}, of_tensors(modify_backward)));
  });
  module.def("behind_barrier", [](const py::args& tensors) { return wrapped(behind_barrier(tensors_among(tensors))); });
  module.def("next_draw", [](c10::Device device) { return wrapped(next_draw(tpu_of(device))); });
  module.def("redraw", [](const at::Tensor& place, const py::function& body) {
    py::object result;
    redraw(place, [&] { result = body(); });
    return result;
  });
}};

}  // namespace
}  // namespace systolic::glue
