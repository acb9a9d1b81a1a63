// c10d's Backend and Work for the device. Python cannot derive from Backend, and DDP's reducer and the functional
// collectives call it from C++, so this class hands each call to torch_systolic.distributed's Group.
#include <ATen/core/LegacyTypeDispatch.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

namespace py = pybind11;
using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Milliseconds = std::chrono::milliseconds;

// c10d calls and frees its objects on any thread, with or without the GIL, and up to the process's very end.
class PythonCallable {
 public:
  explicit PythonCallable(py::object callable) : callable_(std::move(callable)) {}
  PythonCallable(const PythonCallable&) = delete;
  PythonCallable& operator=(const PythonCallable&) = delete;
  ~PythonCallable() {
    PyObject* callable = callable_.release().ptr();
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(callable);
    PyGILState_Release(state);
  }

  template <class Result, class... Arguments>
  Result call(const Arguments&... arguments) const {
    // As on other devices, autograd sees nothing of what a collective writes.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const py::gil_scoped_acquire gil;
    return callable_(arguments...).template cast<Result>();
  }

 private:
  py::object callable_;
};

// Whatever uses the results is queued behind the collective, so there is nothing for the host to wait for.
class QueuedWork final : public c10d::Work {
 public:
  explicit QueuedWork(Tensors results) : results_(std::move(results)) { finish(); }

  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  Tensors results_;
};

// A transfer that Gloo has begun. `finish` takes a timeout, waits for it and delivers the data.
class HostWork final : public c10d::Work {
 public:
  HostWork(WorkPtr transfer, py::object finish) : transfer_(std::move(transfer)), finish_(std::move(finish)) {}

  bool wait(Milliseconds timeout) override {
    // Gloo's send and recv would wait for a second message.
    if (!has_finished_) finish_.call<void>(timeout);
    has_finished_ = true;
    c10d::Work::synchronize();
    return true;
  }
  bool isCompleted() override { return transfer_->isCompleted(); }
  bool isSuccess() const override { return transfer_->isSuccess(); }
  std::exception_ptr exception() const override { return transfer_->exception(); }
  int sourceRank() const override { return transfer_->sourceRank(); }
  Tensors result() override { return transfer_->result(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return transfer_->getFuture(); }

 private:
  WorkPtr transfer_;
  PythonCallable finish_;
  std::atomic<bool> has_finished_ = false;
};

class Backend final : public c10d::Backend {
 public:
  // `serve` takes the name of one of ProcessGroup's methods, and then its arguments.
  Backend(int rank, int size, py::object serve) : c10d::Backend(rank, size), serve_(std::move(serve)) {}

  const std::string getBackendName() const override { return "tpu_dist"; }  // NOLINT(readability-const-return-type)
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { serve_.call<void>("start_coalescing"); }
  WorkPtr endCoalescing() override { return serve("end_coalescing"); }
  void setTimeout(Milliseconds timeout) override { serve_.call<void>("set_timeout", timeout); }
  void shutdown() override { serve_.call<void>("shutdown"); }
  void abort() override { shutdown(); }

  WorkPtr barrier(const c10d::BarrierOptions& options) override { return serve("barrier", options); }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return serve("broadcast", tensors, options);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return serve("allreduce", tensors, options);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return serve("allreduce_coalesced", tensors, options);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return serve("reduce", tensors, options);
  }
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return serve("allgather", outputs, inputs, options);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    return serve("all_gather_single", output, input, options);
  }
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return serve("allgather_coalesced", outputs, inputs, options);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return serve("all_gather_single_coalesced", outputs, inputs, options);
  }
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return serve("gather", outputs, inputs, options);
  }
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override {
    return serve("scatter", outputs, inputs, options);
  }
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override {
    return serve("reduce_scatter", outputs, inputs, options);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return serve("reduce_scatter_single", output, input, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return serve("reduce_scatter_single_coalesced", outputs, inputs, options);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) override {
    return serve("all_to_all_single", output, input, output_splits, input_splits, options);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return serve("alltoall", outputs, inputs, options);
  }
  WorkPtr send(Tensors& tensors, int peer, int tag) override { return serve("send", tensors, peer, tag); }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override { return serve("recv", tensors, peer, tag); }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override { return serve("recv_anysource", tensors, tag); }

 private:
  template <class... Arguments>
  WorkPtr serve(const char* method, const Arguments&... arguments) const {
    return serve_.call<WorkPtr>(method, arguments...);
  }

  PythonCallable serve_;
};

const Bindings process_groups{[](py::module_& module) {
  module.def("process_group_backend", [](int rank, int size, py::object serve) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<Backend>(rank, size, std::move(serve));
  });
  module.def("queued_work",
             [](Tensors results) -> WorkPtr { return c10::make_intrusive<QueuedWork>(std::move(results)); });
  module.def("host_work", [](WorkPtr transfer, py::object finish) -> WorkPtr {
    return c10::make_intrusive<HostWork>(std::move(transfer), std::move(finish));
  });
}};

}  // namespace
}  // namespace systolic::glue
