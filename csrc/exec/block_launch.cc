#include "exec/block_launch.h"

#include <algorithm>

#include "pjrt/description.h"
#include "pjrt/out_of_memory.h"

namespace systolic::exec {
namespace {

// Fewer than the 32 launches that a PJRT client queues by default.
constexpr size_t kQueuedWithPeers = 24;

// With the device's padding and the programs that it has loaded. Nothing if the plugin does not say.
std::optional<int64_t> free_bytes_on(const pjrt::Device& device) {
  const std::map<std::string, int64_t> statistics = pjrt::memory_statistics(device);
  if (!statistics.contains("bytes_limit")) return std::nullopt;
  return statistics.at("bytes_limit") - statistics.at("bytes_in_use");
}

class BlockLaunch {
 public:
  BlockLaunch(Executor& executor, const Executable& executable, const pjrt::Device& device, const Inputs& inputs,
              std::shared_ptr<pjrt::Event> earlier)
      : executor_(executor),
        program_(*executable.program),
        blocks_(*executable.blocks),
        device_(device),
        inputs_(inputs),
        earlier_(std::move(earlier)),
        made_(blocks_.sequence.types.size()),
        is_withheld_(made_.size()) {
    for (const int64_t input : inputs.withheld) is_withheld_[input] = true;
  }

  pjrt::Launch run() {
    const blocks::Sequence& sequence = blocks_.sequence;
    if (executor_.target().platform != Platform::cpu && program_.aliases().size() > inputs_.withheld.size())
      check_room();
    for (const auto& [slot, bits] : sequence.scalars)
      made_[slot] = executor_.upload(device_, sequence.types[slot], &bits);
    try {
      for (const blocks::Piece& piece : sequence.pieces) launch(piece);
    } catch (const Error& error) {
      hand_over_updates(error);
    }
    pjrt::Launch whole{{}, std::move(events_.back())};
    events_.pop_back();
    whole.done->include(events_);
    for (const size_t slot : sequence.outputs) whole.outputs.push_back(std::move(made_[slot]));
    return whole;
  }

 private:
  void check_room() const {
    int64_t needed = blocks_.working_bytes;
    for (const auto& block : blocks_.executables) needed += block->loaded ? block->loaded->code_bytes() : 0;
    const auto& all = executor_.target().client->devices();
    std::vector<const pjrt::Device*> devices;
    for (const int64_t index : program_.placement() ? program_.placement()->mesh->devices : Dims{})
      devices.push_back(&all[index]);
    if (devices.empty()) devices.push_back(&device_);
    for (const pjrt::Device* device : devices) {
      if (free_bytes_on(*device).value_or(needed) >= needed) continue;
      wait_for_earlier_launch(/*is_interruptible=*/true);
      if (const int64_t free = free_bytes_on(*device).value_or(needed); free < needed) {
        throw pjrt::lack_of_memory(text("a program's blocks need ", needed, " bytes of HBM, and ", free, " are free"));
      }
    }
  }

  void wait_for_earlier_launch(bool is_interruptible) const try {
    if (earlier_) earlier_->wait(is_interruptible);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that launch's own results raise it.
  }

  // Ctrl-C cannot end it, since the sequence would be left half launched.
  void wait_for_piece(const std::shared_ptr<pjrt::Event>& event) const {
    // Waiting inside the plugin for a peer that has died would never end.
    if (inputs_.before_waiting_for_peers && !event->is_ready()) inputs_.before_waiting_for_peers(event);
    event->wait(/*is_interruptible=*/false);
  }

  void launch(const blocks::Piece& piece) {
    const Executable& block = *blocks_.executables[piece.program];
    buffers_.clear();
    withheld_.clear();
    types_.clear();
    for (const size_t slot : piece.inputs)
      buffers_.push_back(slot < inputs_.buffers.size() ? inputs_.buffers[slot] : made_[slot].get());
    for (const Alias& alias : block.program->aliases()) {
      if (is_withheld_[piece.inputs[alias.input]]) withheld_.push_back(alias.input);
    }
    for (const size_t slot : piece.outputs) types_.push_back(&blocks_.sequence.types[slot]);

    pjrt::Launch launched = launch_or_try_again(block);
    for (size_t i = 0; i < piece.outputs.size(); ++i) made_[piece.outputs[i]] = std::move(launched.outputs[i]);
    for (const size_t slot : piece.released) made_[slot] = nullptr;
    events_.push_back(std::move(launched.done));
    if (inputs_.before_waiting_for_peers && events_.size() > kQueuedWithPeers)
      wait_for_piece(events_[events_.size() - 1 - kQueuedWithPeers]);
  }

  pjrt::Launch launch_or_try_again(const Executable& block) {
    try {
      return executor_.launch(block, device_, {buffers_, withheld_}, types_);
    } catch (const Error& error) {
      // A collective that has failed for any other reason may have begun.
      const bool may_have_begun = block.program->has_collective() && error.kind() != ErrorKind::out_of_memory;
      if (may_have_begun || std::ranges::any_of(buffers_, &pjrt::Buffer::is_consumed)) throw;
    }
    wait_for_earlier_launch(/*is_interruptible=*/false);
    for (const auto& event : events_) wait_for_piece(event);
    return executor_.launch(block, device_, {buffers_, withheld_}, types_);
  }

  [[noreturn]] void hand_over_updates(const Error& error) {
    std::vector<Alias> done;
    for (const Alias& alias : program_.aliases()) {
      if (made_[blocks_.sequence.outputs[alias.output]]) done.push_back(alias);
    }
    const auto has_consumed = [&](const Alias& alias) { return inputs_.buffers[alias.input]->is_consumed(); };
    if (!inputs_.on_stranded_output || std::ranges::none_of(done, has_consumed)) throw error;
    for (const Alias& alias : done) inputs_.on_stranded_output(alias, made_[blocks_.sequence.outputs[alias.output]]);
    fail(error.kind(), error.what(), "\nThe step had run in part: ", done.size(), " of the ", program_.aliases().size(),
         " tensors that it updates in place have their new values, and the others their old ones");
  }

  Executor& executor_;
  const Program& program_;
  const Blocks& blocks_;
  const pjrt::Device& device_;
  const Inputs& inputs_;
  const std::shared_ptr<pjrt::Event> earlier_;
  // By slot.
  std::vector<std::shared_ptr<pjrt::Buffer>> made_;
  std::vector<bool> is_withheld_;
  std::vector<std::shared_ptr<pjrt::Event>> events_;
  // The arguments of the current piece.
  std::vector<const pjrt::Buffer*> buffers_;
  std::vector<int64_t> withheld_;
  std::vector<const Type*> types_;
};

}  // namespace

pjrt::Launch launch_blocks(Executor& executor, const Executable& executable, const pjrt::Device& device,
                           const Inputs& inputs, std::shared_ptr<pjrt::Event> earlier) {
  return BlockLaunch(executor, executable, device, inputs, std::move(earlier)).run();
}

}  // namespace systolic::exec
