#include "runtime/launcher.h"

#include <algorithm>

#include "base/waiting.h"
#include "ir/attributes.h"
#include "ir/structure.h"
#include "pjrt/out_of_memory.h"
#include "runtime/host_values.h"
#include "runtime/live_tensors.h"
#include "runtime/ranks.h"
#include "runtime/runtime.h"
#include "runtime/taints.h"

namespace systolic::runtime {
namespace {

constexpr size_t kCachedAliasings = 16;

ProgramIo types_of(const padding::PaddedProgram& padded) {
  ProgramIo types;
  for (const Type& type : padded.input_types) types.inputs.push_back(&type);
  for (const Type& type : padded.output_types) types.outputs.push_back(&type);
  return types;
}

// Each block is a launch, which is most of what a replay would cost the host.
std::shared_ptr<const exec::Options> options_for(cuts::Reason reason, const Runtime& runtime) {
  std::shared_ptr<const exec::Options> options = runtime.options();
  if (reason != cuts::Reason::replay || !options->shares_blocks) return options;
  auto whole = std::make_shared<exec::Options>(*options);
  whole->shares_blocks = false;
  return whole;
}

}  // namespace

// One job on its way to the device. Each stage that is slow lets go of the Lock. If another thread takes it meanwhile,
// the work is extracted anew, and what the stages have found is used again.
class Launcher::Run {
 public:
  Run(Launcher& launcher, const Lock& lock, const Job& job)
      : launcher_(launcher), device_(launcher.device_), runtime_(device_.runtime()), lock_(lock), job_(job) {}

  void run() {
    while (true) {
      is_stale_ = false;
      work_.reset();
      launcher_.wait_for_sequence(lock_);
      Batch batch = job_.collect();
      if (!runtime_.meshes.is_empty() && first_mesh_of(batch)) {
        batch = {};
        launcher_.run(lock_, {[&] { return first_mesh_of(job_.collect()).value_or(Batch{}); }, job_.reason, job_.work});
        continue;
      }
      if (work_.emplace(std::move(batch)).is_empty()) return;
      if (!find_schedule()) continue;
      if (!schedule_.pieces.empty()) {
        run_pieces();
      } else if (find_executable() && gather_inputs() && find_room() && meet_peers()) {
        return launch();
      }
    }
  }

 private:
  // Like each stage, it returns whether the extraction is still good.
  template <class Body>
  bool without_lock(const Body& body) {
    is_stale_ |= !lock_.while_released(body);
    return !is_stale_;
  }

  exec::ExecutableCache::Key key_of(std::shared_ptr<const Program> program) const {
    return {std::move(program), options_, executor_};
  }

  bool find_schedule() {
    const std::shared_ptr<const Program>& exact = work_->program();
    // On a mesh, another thread may have changed how the inputs are sharded.
    if (work_->mesh() != 0) executable_ = nullptr;
    if (scheduled_ && *scheduled_ == *exact) return true;
    scheduled_ = exact;
    schedule_ = {};
    executable_ = nullptr;
    future_ = runtime_.executables.find(key_of(placed(exact, *work_, work_->types(), runtime_.meshes)));
    if (future_) return !has_padded_input() || prefer_padded();
    const cuts::Freedom freedom{job_.may_cut, runtime_.settings.size_buckets,
                                job_.reason == cuts::Reason::changing_ops};
    return without_lock([&] {
      const std::scoped_lock lock(launcher_.history_mutex_);
      schedule_ = cuts::split(scheduled_, freedom, launcher_.history_, runtime_.limits);
    });
  }

  bool has_padded_input() const {
    return std::ranges::any_of(work_->graph().inputs(), [](const Node* input) {
      return input->array && input->array->buffer && !input->array->host && input->array->buffer->type() != input->type;
    });
  }

  // A padded loop that passes through sizes with a program of their own would otherwise compile two repackings.
  bool prefer_padded() {
    std::optional<cuts::Padding> padding;
    const bool is_fresh = without_lock([&] {
      const std::scoped_lock lock(launcher_.history_mutex_);
      if (runtime_.settings.size_buckets)
        padding = launcher_.history_.buckets.pad_as_before(scheduled_, runtime_.limits);
    });
    if (!is_fresh) scheduled_ = nullptr;
    if (!is_fresh || !padding || !padding->padded) return is_fresh;
    padded_types_ = types_of(*padding->padded);
    if (runtime_.executables.find(
            key_of(placed(with_aliases(padding->padded), *work_, padded_types_, runtime_.meshes))))
      schedule_.padding = std::move(*padding);
    return true;
  }

  void run_pieces() {
    std::vector<Values> pieces;
    for (const cuts::Piece& piece : schedule_.pieces) {
      Values& roots = pieces.emplace_back();
      for (const size_t position : piece) roots.emplace_back(work_->graph().nodes()[position]);
    }
    work_.reset();
    scheduled_ = nullptr;
    for (Values& roots : pieces) {
      if (schedule_.reason_for_pieces == cuts::Reason::changing_ops) {
        run_glue(std::exchange(roots[0], {}));
        continue;
      }
      const auto collect = [&] { return Batch{roots, job_.collect().storages}; };
      launcher_.run(lock_, {collect, schedule_.reason_for_pieces, job_.work, /*may_cut=*/false});
      roots.clear();
    }
  }

  void run_glue(const Value& root) {
    const auto compute = [&](const Value& value) {
      launcher_.run(lock_, {[&] { return Batch{{value}}; }, cuts::Reason::changing_ops, job_.work, /*may_cut=*/false});
      launcher_.wait_until(lock_, runtime_.limits.glue_launches_ahead);
    };
    Node& node = *root.node();
    if (node.op != Op::concatenate || node.inputs.size() < cuts::kLeastOperandsWritten || node.checks)
      return compute(root);
    const int64_t axis = root.as<attributes::Axis>().axis;
    Values operands;
    for (Node* operand : node.inputs) operands.emplace_back(operand);
    Value joined = zeros(root.type());
    int64_t start = 0;
    for (const Value& operand : operands) {
      joined = dynamic_update_axis(joined, operand, axis, input(Number(start), DType::s32));
      compute(joined);
      start += operand.size(axis);
    }
    if (!root.is_computed()) become_buffer(node, joined.node()->array);
  }

  std::shared_ptr<const Program> with_aliases(const std::shared_ptr<const padding::PaddedProgram>& padded) {
    std::vector<Alias> aliases = find_aliases(work_->donors(), padded_types_);
    if (const auto* last = launcher_.aliased_.find(padded); last != nullptr && (*last)->aliases() == aliases)
      return *last;
    auto program = std::make_shared<Program>(*padded->program);
    program->set_aliases(std::move(aliases));
    return launcher_.aliased_.put(padded, std::move(program), kCachedAliasings);
  }

  const ProgramIo& types() const { return schedule_.padding.padded ? padded_types_ : work_->types(); }

  bool find_executable() {
    if (executable_) return true;
    const auto& padded = schedule_.padding.padded;
    program_ = scheduled_;
    if (padded) {
      padded_types_ = types_of(*padded);
      program_ = with_aliases(padded);
    }
    program_ = placed(program_, *work_, types(), runtime_.meshes);
    if (padded || work_->mesh() != 0) future_ = runtime_.executables.find(key_of(program_));
    if (work_->mesh() != 0) schedule_.padding.anticipated.clear();
    if (future_ && schedule_.padding.anticipated.empty() &&
        future_->wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
      executable_ = runtime_.executable_for(key_of(program_), *future_);
      return true;
    }
    return without_lock([&] {
      std::vector<Runtime::Wanted> wanted;
      for (const auto& one : schedule_.padding.anticipated)
        wanted.push_back({key_of(one), cuts::Reason::anticipated, true});
      wanted.push_back({key_of(program_), job_.reason, padded != nullptr});
      executable_ = runtime_.compile(wanted).back();
    });
  }

  std::shared_ptr<const Mesh> mesh() const { return mesh_of(*program_); }
  bool gather_inputs() { return inputs_.gather(lock_, {*work_, *program_, types(), schedule_.padding}); }

  bool find_room() {
    withheld_.clear();
    needed_bytes_ = executable_->working_bytes();
    for (const Alias& alias : program_->aliases()) {
      if (can_donate(*work_->graph().inputs()[alias.input])) continue;
      withheld_.push_back(alias.input);
      const Type& type = *types().inputs[alias.input];
      if (!executor_->target().is_dry)
        needed_bytes_ += (mesh() ? sharding_of(*program_, alias.input).tile(*mesh(), type) : type).bytes();
    }
    int64_t freed_bytes = 0;
    for (const DeviceStorage* storage : work_->overwritten()) {
      const Node& backup = *storage->past().backup.node();
      if (!mesh() && backup.references == 1 && backup.array.use_count() == 1) freed_bytes += backup.type.bytes();
    }
    int64_t running_bytes = 0;
    for (const auto& outcome : launcher_.in_flight_)
      running_bytes += outcome->is_settled() ? 0 : outcome->working_bytes();
    const int64_t bytes = needed_bytes_ - freed_bytes;
    Memory& memory = mesh() ? runtime_.memory_of(mesh()->devices[0]) : device_.memory();
    if (memory.has_room(bytes) && executor_->can_allocate(std::max<int64_t>(bytes, 0) + running_bytes)) return true;
    if (running_bytes == 0 || std::exchange(has_waited_, true)) memory.refuse("a program", needed_bytes_);
    return launcher_.wait_until(lock_, 0) && find_room();
  }

  bool meet_peers() {
    if (!program_->has_collective() || !needs_agreement() || agreed_ == program_->hash()) return true;
    without_lock([&] { agree_with_peers(*program_, executable_->fingerprint()); });
    agreed_ = program_->hash();
    return !is_stale_;
  }

  void launch() {
    const Span span("tpu::launch");
    for (DeviceStorage* storage : work_->overwritten()) storage->drop_backup();
    for (const int64_t index : mesh() ? mesh()->devices : Dims{device_.index()})
      runtime_.memory_of(index).raise_peak(runtime_.memory_of(index).bytes_in_use() + needed_bytes_);
    if (mesh() && runtime_.mesh_launches) runtime_.mesh_launches->push_back(executable_);
    if (runtime_.events.reports_everything) {
      const bool is_planned = executor_->target().is_estimated;
      runtime_.events.report(
          ProgramLaunch{program_, device_.index(), occupancy_of(device_.memory(), *work_, *executable_, types()),
                        is_planned ? std::make_shared<const LiveTensors>(live_tensors(device_, &*work_)) : nullptr});
    }
    std::vector<std::shared_ptr<const CheckSpec>> specs;
    for (const auto& one : work_->checks()) specs.push_back(one->spec);
    const auto outcome = std::make_shared<Outcome>(std::move(specs), needed_bytes_);
    const std::vector<std::shared_ptr<const Taints>> taints = taints_of_outputs(*work_, outcome);
    const auto copies = host_copies_of_outputs(*work_, device_.memory());
    Values outputs(work_->outputs().begin(), work_->outputs().end());

    // Its end, with the Lock held, lets the other threads go on.
    std::promise<void> sequence;
    if (executable_->blocks) launcher_.sequence_ = sequence.get_future();
    const auto listener = runtime_.events.launch_listener.load();
    const auto began = listener ? std::chrono::system_clock::now() : std::chrono::system_clock::time_point();
    const auto finish = [&](size_t i, std::shared_ptr<pjrt::Buffer> buffer) {
      if (outputs[i].is_computed()) return;
      become_buffer(*outputs[i].node(),
                    std::make_shared<const Array>(std::move(buffer), copies.empty() ? nullptr : copies[i],
                                                  taints.empty() ? nullptr : taints[i]));
    };
    pjrt::Launch launched = start(finish);
    if (listener && launched.done) (*listener)(*program_, device_.index(), began, *launched.done);
    for (size_t i = 0; i < outputs.size(); ++i) finish(i, std::move(launched.outputs[i]));
    const bool has_results = work_->check_results().defined() && !executor_->target().is_dry;
    outcome->begin(std::move(launched.done), has_results ? work_->check_results().node()->array->buffer : nullptr);
    launcher_.in_flight_.push_back(outcome);
    job_.work.watch(outcome, 0);
    for (size_t i = 0; i < work_->checks().size(); ++i) {
      Check& one = *work_->checks()[i];
      one.worst_offset = {};
      one.result = std::make_shared<const Taints>(Taints{{outcome, check_bit(i)}});
      if (const auto recorder = one.recorder.lock()) recorder->watch(outcome, check_bit(i));
    }
  }

  // If it fails, `finish` is given each output that has already taken its input's memory.
  pjrt::Launch start(const std::function<void(size_t, std::shared_ptr<pjrt::Buffer>)>& finish) {
    pjrt::Launch launched;
    std::vector<std::pair<size_t, std::shared_ptr<pjrt::Buffer>>> stranded;
    const auto execute = [&] {
      exec::Inputs inputs{inputs_.buffers(), withheld_};
      const auto set_deadline = [&](const std::shared_ptr<pjrt::Event>& done) { set_peers_deadline(*program_, done); };
      if (program_->has_collective()) inputs.before_waiting_for_peers = set_deadline;
      inputs.on_stranded_output = [&](const Alias& alias, auto buffer) {
        stranded.emplace_back(alias.output, std::move(buffer));
      };
      launched = executor_->launch(*executable_, device_.memory().device, inputs, types().outputs);
      if (program_->has_collective() && launched.done) set_deadline(launched.done);
    };
    const bool waits = executor_->launch_waits(*executable_);
    // Without the Lock, nothing else keeps them.
    std::vector<std::pair<Value, std::shared_ptr<const Array>>> inputs;
    for (Node* input : waits ? work_->graph().inputs() : std::vector<Node*>{})
      inputs.emplace_back(Value(input), input->array);
    try {
      if (!waits) {
        execute();
        return launched;
      }
      lock_.while_released([&] {
        execute();
        if (program_->has_collective() && launched.done) wait_quietly(*launched.done);
      });
      return launched;
    } catch (const Error& error) {
      if (!waits)
        for (Node* input : work_->graph().inputs()) inputs.emplace_back(Value(input), input->array);
      const auto cause = std::make_shared<const Error>(
          error.kind(),
          text("this tensor was lost in a launch that failed; write to it, or load it again: ", error.what()));
      for (const auto& [value, array] : inputs) {
        if (array && array->buffer && array->buffer->is_consumed())
          value.node()->array = std::make_shared<const Array>(Array{.lost = cause});
      }
      for (auto& [output, buffer] : stranded) finish(output, std::move(buffer));
      throw;
    }
  }

  // The CPU plugin makes whoever frees a donated buffer wait for all earlier launches, which must not happen under the
  // Lock while a peer still needs that to launch.
  static void wait_quietly(const pjrt::Event& done) try {
    done.wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): as on a chip, the launch's Outcome raises it.
  }

  Launcher& launcher_;
  Device& device_;
  Runtime& runtime_;
  const Lock& lock_;
  const Job& job_;
  const std::shared_ptr<exec::Executor> executor_ = runtime_.executor();
  const std::shared_ptr<const exec::Options> options_ = options_for(job_.reason, runtime_);

  std::optional<Extraction> work_;
  bool is_stale_ = false;

  // The exact program, and how it runs.
  std::shared_ptr<const Program> scheduled_;
  cuts::Schedule schedule_;
  // What is launched.
  std::shared_ptr<const Program> program_;
  ProgramIo padded_types_;
  std::optional<exec::ExecutableCache::Future> future_;
  std::shared_ptr<const exec::Executable> executable_;

  LaunchInputs inputs_{device_, executor_, options_, launcher_.numbers_};
  std::vector<int64_t> withheld_;
  int64_t needed_bytes_ = 0;
  bool has_waited_ = false;
  std::optional<uint64_t> agreed_;
};

void Launcher::run(const Lock& lock, const Job& job) try { Run(*this, lock, job).run(); } catch (const Error& error) {
  throw pjrt::with_device_named(error, device_.index());
}

void Launcher::wait_for_sequence(const Lock& lock) {
  while (sequence_.valid() && sequence_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
    lock.while_released([sequence = sequence_] { wait_for(sequence, "waiting for another thread's launches"); });
}

bool Launcher::wait_until(const Lock& lock, size_t launches) {
  bool is_undisturbed = true;
  std::erase_if(in_flight_, [](const auto& outcome) { return outcome->is_settled(); });
  if (in_flight_.size() > launches) {
    const std::vector oldest(in_flight_.begin(), in_flight_.end() - static_cast<int64_t>(launches));
    is_undisturbed = lock.while_released([&] {
      const Span span("tpu::wait");
      for (const auto& outcome : oldest) outcome->settle();
    });
  }
  return is_undisturbed;
}

bool Launcher::is_idle() const { return std::ranges::all_of(in_flight_, &Outcome::is_ready); }

}  // namespace systolic::runtime
