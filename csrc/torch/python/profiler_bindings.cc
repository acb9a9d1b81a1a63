// Each program's time on the device, as a kernel in torch.profiler.
//
// PJRT tells when a launch ends and not when it starts, so a program counts from when it was queued or the one before
// it ended, whichever is later.
#include "torch/device/versions.h"

#if SYSTOLIC_HAS_DEVICE_PROFILER
#define USE_KINETO
#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include <future>

#include "torch/device/device.h"
#include "torch/python/bindings.h"

namespace systolic::glue {
namespace {

using Moment = std::chrono::system_clock::time_point;

// Of the host's events that are open on this thread.
thread_local std::vector<uint64_t> correlation_ids;

struct TimedLaunch {
  std::string name;
  int device;
  uint64_t correlation_id;
  Moment queued;
  std::future<Moment> ended;
};

class ProfilerSession final : public libkineto::IActivityProfilerSession {
 public:
  ~ProfilerSession() override { stop(); }

  void start() override {
    const auto note = [launches = launches_](const Program& program, int device, Moment queued,
                                             const pjrt::Event& done) {
      const auto end = std::make_shared<std::promise<Moment>>();
      const std::string name = text("tpu::program ", program.hash() % 100'000, " (", program.size(), " ops)");
      launches->push_back(
          {name, device, correlation_ids.empty() ? 0 : correlation_ids.back(), queued, end->get_future()});
      done.on_ready([end] { end->set_value(std::chrono::system_clock::now()); });
    };
    listener_ = std::make_shared<const runtime::Events::LaunchListener>(note);
    the_runtime().events.launch_listener = listener_;
  }

  void stop() override {
    if (auto own = std::exchange(listener_, nullptr))
      the_runtime().events.launch_listener.compare_exchange_strong(own, nullptr);
  }

  void processTrace(libkineto::ActivityLogger&) override {}

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback host_event, int64_t,
                    int64_t) override {
    std::vector<TimedLaunch> launches;
    {
      const runtime::Lock lock;
      launches = std::exchange(*launches_, {});
    }
    std::map<int, Moment> latest_ends;
    for (TimedLaunch& launch : launches) {
      // The profiler has waited for the device, so this only leaves out a launch that hangs.
      if (launch.ended.wait_for(std::chrono::seconds(1)) != std::future_status::ready) continue;
      const Moment began = std::max(launch.queued, latest_ends[launch.device]);
      const Moment ended = latest_ends[launch.device] = std::max(began, launch.ended.get());
      trace_->emplace_activity(trace_->span, libkineto::ActivityType::CONCURRENT_KERNEL, launch.name);
      libkineto::GenericTraceActivity& kernel = *trace_->activities.back();
      kernel.startTime = std::chrono::nanoseconds(began.time_since_epoch()).count();
      kernel.endTime = std::chrono::nanoseconds(ended.time_since_epoch()).count();
      kernel.resource = launch.device;
      kernel.linked = host_event(static_cast<int32_t>(launch.correlation_id));
      kernel.log(logger);
    }
  }

  std::vector<std::string> errors() override { return {}; }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    return std::make_unique<libkineto::DeviceInfo>(0, INT32_MAX, "tpu", "programs");
  }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(trace_); }
  void pushCorrelationId(uint64_t id) override { correlation_ids.push_back(id); }
  void popCorrelationId() override {
    if (!correlation_ids.empty()) correlation_ids.pop_back();
  }

 private:
  // The Lock guards the list.
  const std::shared_ptr<std::vector<TimedLaunch>> launches_ = std::make_shared<std::vector<TimedLaunch>>();
  std::shared_ptr<const runtime::Events::LaunchListener> listener_;
  std::unique_ptr<libkineto::CpuTraceBuffer> trace_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class DeviceProfiler final : public libkineto::IActivityProfiler {
 public:
  using Activities = std::set<libkineto::ActivityType>;

  const std::string& name() const override { return name_; }
  const Activities& availableActivities() const override { return activities_; }
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(const Activities& wanted,
                                                                 const libkineto::Config&) override {
    return wanted.contains(libkineto::ActivityType::CONCURRENT_KERNEL) ? std::make_unique<ProfilerSession>() : nullptr;
  }
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(int64_t, int64_t, const Activities& wanted,
                                                                 const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  const std::string name_ = "tpu";
  const Activities activities_{libkineto::ActivityType::CONCURRENT_KERNEL};
};

const Bindings device_profiler{
    [](pybind11::module_&) { torch::profiler::impl::RegisterPrivateUse1Profiler<DeviceProfiler>(); }};

}  // namespace
}  // namespace systolic::glue
#endif
