// torch.accelerator.Graph, as on CUDA: capturing computes nothing, and a replay reads and writes the same tensors.
#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>

#include <fstream>

#include "torch/device/device.h"
#include "torch/device/errors.h"
#include "torch/graph/graph.h"

namespace systolic::glue {
namespace {

class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  explicit AcceleratorGraph(const at::GraphImplArgs& arguments) : keeps_graph_(arguments.keep_graph) {}

  // Other threads never see a capture, so all modes are the same. XLA plans each program's memory, so pools are names.
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override {
    TORCH_CHECK(!graph_ && !recording_, "this Graph holds a captured graph already; call reset(), or make another");
    static std::atomic<uint64_t> pool_count = 0;
    pool_ = pool == c10::MempoolId_t{0, 0} ? c10::MempoolId_t{++pool_count, 0} : pool;
    runtime::Device& tpu = tpu_of(kTpu);
    translating_errors({}, [&] { recording_.emplace(tpu, Tensors(), /*captures_state=*/true); });
  }

  void capture_end() override {
    TORCH_CHECK(recording_ && recording_->is_on_this_thread(),
                "capture_end() must follow capture_begin(), on the same thread");
    GraphRecording recording = *std::exchange(recording_, std::nullopt);
    translating_errors({}, [&] { graph_.emplace(std::move(recording), Tensors(), Tensors()); });
  }

  // A program is compiled at its first replay, when it is known which of the graph's tensors are still alive.
  void instantiate() override {
    captured("instantiate");
    TORCH_CHECK(keeps_graph_, "instantiate() is for a Graph that was made with keep_graph=True");
  }

  void replay() override {
    TracedGraph& graph = captured("replay");
    translating_errors({}, [&] {
      check(graph.is_intact(),
            "a tensor that this Graph reads has been freed or replaced. Keep its inputs alive and copy_() new values "
            "into them, or use torch.tpu.capture()");
      graph.call({});
      graph.launch();
    });
  }

  void reset() override {
    recording_.reset();
    graph_.reset();
  }

  c10::MempoolId_t pool() const override {
    TORCH_CHECK(graph_, "pool() was called on a Graph that has captured nothing; capture some work first");
    return pool_;
  }

  void enable_debug_mode() override { is_in_debug_mode_ = true; }

  void debug_dump(const std::string& path) override {
    if (!is_in_debug_mode_ && !keeps_graph_) return TORCH_WARN("call enable_debug_mode() before debug_dump()");
    const std::string stablehlo = captured("debug_dump").stablehlo();
    std::ofstream file(path);
    TORCH_CHECK(file << stablehlo << std::flush, "could not write the graph to ", path);
  }

 private:
  TracedGraph& captured(const char* method) {
    TORCH_CHECK(graph_, method, "() was called on a Graph that has captured nothing; capture some work first");
    return *graph_;
  }

  const bool keeps_graph_;
  bool is_in_debug_mode_ = false;
  c10::MempoolId_t pool_;
  std::optional<GraphRecording> recording_;
  std::optional<TracedGraph> graph_;
};

}  // namespace

void register_accelerator_graph() {
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kTpu, /*lower_case=*/false), [](at::GraphImplArgs arguments) {
    return std::unique_ptr<at::GraphImplInterface>(new AcceleratorGraph(arguments));
  });
}

}  // namespace systolic::glue
#else
#include "torch/graph/graph.h"

void systolic::glue::register_accelerator_graph() {}
#endif
