#include "exec/block_executor.h"

#include <algorithm>
#include <chrono>

namespace systolic::exec {
namespace {

// Fewer than the 32 launches that a PJRT client queues by default.
constexpr size_t kQueuedWithPeers = 24;

// The most that is allocated at once beyond the program's inputs. `types` are by slot, and those of one device's tiles.
int64_t peak_bytes(const Blocks& blocks, const std::vector<Type>& types, size_t input_count) {
  const blocks::Sequence& sequence = blocks.sequence;
  int64_t live = 0;
  int64_t peak = 0;
  for (const blocks::Piece& piece : sequence.pieces) {
    peak = std::max(peak, live + blocks.executables[piece.program]->working_bytes());
    for (const size_t slot : piece.outputs) live += types[slot].bytes();
    for (const Alias& alias : sequence.programs[piece.program]->aliases())
      live -= types[piece.outputs[alias.output]].bytes();
    for (const size_t slot : piece.released) live -= slot < input_count ? 0 : types[slot].bytes();
  }
  return peak;
}

}  // namespace

Blocks BlockExecutor::side_by_side(blocks::Sequence sequence, const std::shared_ptr<const Options>& options) {
  const auto key_of = [&](size_t i) { return ExecutableCache::Key{sequence.programs[i], options, inner()}; };
  std::vector<ExecutableCache::Request> requests;
  for (size_t i = 0; i < sequence.programs.size(); ++i) requests.push_back(cache_.request(key_of(i)));
  // Whoever waits for the whole program shows the progress, and can be interrupted.
  for (const auto& request : requests) request.future.wait();
  Blocks blocks;
  for (size_t i = 0; i < requests.size(); ++i) {
    blocks.executables.push_back(cache_.wait(key_of(i), requests[i].future));
    if (requests[i].is_first) blocks.new_executables.push_back(blocks.executables.back());
  }
  blocks.sequence = std::move(sequence);
  return blocks;
}

Blocks BlockExecutor::in_turn(blocks::Sequence sequence, const std::shared_ptr<const Options>& options,
                              const std::shared_ptr<const Mesh>& mesh, std::vector<Sharding>& slots) {
  Blocks blocks;
  const auto unplaced = std::exchange(sequence.programs, {});
  for (blocks::Piece& piece : sequence.pieces) {
    Placement placement{mesh, {}};
    for (const size_t slot : piece.inputs) placement.inputs.push_back(slots[slot]);
    const auto program = std::make_shared<Program>(*unplaced[piece.program]);
    program->set_placement(std::move(placement));
    const ExecutableCache::Key key{program, options, inner()};
    const ExecutableCache::Request request = cache_.request(key);
    request.future.wait();
    const std::shared_ptr<const Executable> executable = cache_.wait(key, request.future);
    if (request.is_first) blocks.new_executables.push_back(executable);
    piece.program = std::ranges::find(blocks.executables, executable) - blocks.executables.begin();
    if (piece.program == blocks.executables.size()) {
      blocks.executables.push_back(executable);
      sequence.programs.push_back(executable->program);
    }
    for (size_t i = 0; i < piece.outputs.size(); ++i) slots[piece.outputs[i]] = executable->outputs[i];
  }
  blocks.sequence = std::move(sequence);
  return blocks;
}

Executable BlockExecutor::compile(const std::shared_ptr<const Program>& program, const Options& options) {
  const auto began = std::chrono::steady_clock::now();
  std::optional<blocks::Sequence> sequence = options.shares_blocks ? blocks::split(*program) : std::nullopt;
  if (!sequence) return inner()->compile(program, options);

  const auto shared_options = std::make_shared<const Options>(options);
  std::vector<Type> types = sequence->types;
  std::vector<Sharding> outputs;
  Blocks blocks;
  if (const std::optional<Placement>& placement = program->placement()) {
    std::vector<Sharding> slots = placement->inputs;
    slots.resize(types.size());
    blocks = in_turn(std::move(*sequence), shared_options, placement->mesh, slots);
    for (size_t slot = 0; slot < types.size(); ++slot) types[slot] = slots[slot].tile(*placement->mesh, types[slot]);
    for (const size_t slot : blocks.sequence.outputs) outputs.push_back(slots[slot]);
  } else {
    blocks = side_by_side(std::move(*sequence), shared_options);
  }
  blocks.working_bytes = peak_bytes(blocks, types, program->input_count());
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  return {program,           nullptr, "blocks", took.count(), std::make_shared<const Blocks>(std::move(blocks)),
          std::move(outputs)};
}

pjrt::Launch BlockExecutor::launch(const Executable& executable, const pjrt::Device& device, Inputs inputs,
                                   std::span<const Type* const> output_types) {
  if (!executable.blocks) return inner()->launch(executable, device, inputs, output_types);

  const blocks::Sequence& sequence = executable.blocks->sequence;
  std::vector<std::shared_ptr<pjrt::Buffer>> made(sequence.types.size());
  for (const auto& [slot, bits] : sequence.scalars) made[slot] = upload(device, sequence.types[slot], &bits);
  std::vector<bool> is_withheld(sequence.types.size());
  for (const int64_t input : inputs.withheld) is_withheld[input] = true;

  std::vector<std::shared_ptr<pjrt::Event>> events;
  std::vector<const pjrt::Buffer*> buffers;
  std::vector<int64_t> withheld;
  std::vector<const Type*> types;
  for (const blocks::Piece& piece : sequence.pieces) {
    const Executable& block = *executable.blocks->executables[piece.program];
    buffers.clear();
    withheld.clear();
    types.clear();
    for (const size_t slot : piece.inputs)
      buffers.push_back(slot < inputs.buffers.size() ? inputs.buffers[slot] : made[slot].get());
    for (const Alias& alias : block.program->aliases()) {
      if (is_withheld[piece.inputs[alias.input]]) withheld.push_back(alias.input);
    }
    for (const size_t slot : piece.outputs) types.push_back(&sequence.types[slot]);

    pjrt::Launch launched = inner()->launch(block, device, {buffers, withheld}, types);
    for (size_t i = 0; i < piece.outputs.size(); ++i) made[piece.outputs[i]] = std::move(launched.outputs[i]);
    for (const size_t slot : piece.released) made[slot] = nullptr;
    events.push_back(std::move(launched.done));
    // Waiting inside the plugin for a peer that has died would never end.
    if (inputs.before_waiting_for_peers && events.size() > kQueuedWithPeers) {
      const auto& oldest = events[events.size() - 1 - kQueuedWithPeers];
      if (!oldest->is_ready()) inputs.before_waiting_for_peers(oldest);
      oldest->wait(/*is_interruptible=*/false);
    }
  }
  pjrt::Launch whole{{}, std::move(events.back())};
  events.pop_back();
  whole.done->include(events);
  for (const size_t slot : sequence.outputs) whole.outputs.push_back(std::move(made[slot]));
  return whole;
}

}  // namespace systolic::exec
