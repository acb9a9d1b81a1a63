#include "runtime/live_tensors.h"

#include <map>
#include <unordered_set>

#include "ir/origin.h"

namespace systolic::runtime {

Occupancy occupancy_of(const Memory& memory, const Extraction& work, const Program& program, const ProgramIo& types) {
  Occupancy occupancy{.resident_bytes = memory.bytes_in_use()};
  const std::vector<Node*>& inputs = work.graph().inputs();
  std::unordered_set<const pjrt::Buffer*> used;
  for (const Node* input : inputs) {
    if (input->op == Op::buffer && used.insert(input->array->buffer.get()).second) {
      occupancy.resident_bytes -= input->array->buffer->type().bytes();
    }
  }
  for (const Type* type : types.inputs) occupancy.argument_bytes += type->bytes();
  for (const Type* type : types.outputs) occupancy.result_bytes += type->bytes();
  for (const Alias& alias : program.aliases()) {
    const int64_t bytes = types.outputs[alias.output]->bytes();
    occupancy.result_bytes -= bytes;
    if (!can_donate(*inputs[alias.input])) occupancy.resident_bytes += bytes;
  }
  return occupancy;
}

std::vector<Holding> live_tensors(const Device& device) {
  std::unordered_set<const Array*> counted;
  std::map<std::string, Holding> groups;
  for (const DeviceStorage* storage : DeviceStorage::all()) {
    if (storage == nullptr || &storage->device() != &device || !storage->contents().defined()) continue;
    const Node& node = *storage->contents().node();
    if (node.op != Op::buffer || !counted.insert(node.array.get()).second) continue;
    const std::string place =
        node.origin ? text(full_name(*node.origin), " ", node.origin->file, ":", node.origin->line) : "";
    ++groups.try_emplace(text(place, " ", node.type), node.type, node.origin, 0).first->second.count;
  }
  std::vector<Holding> holdings;
  holdings.reserve(groups.size());
  for (auto& [_, holding] : groups) holdings.push_back(std::move(holding));
  return holdings;
}

}  // namespace systolic::runtime
