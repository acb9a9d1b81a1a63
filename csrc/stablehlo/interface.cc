#include "stablehlo/interface.h"

#include <algorithm>
#include <sstream>

#include "ir/collective.h"

namespace systolic {
namespace {

// The rest of the first line that holds `marker`.
std::string_view line_after(std::string_view stablehlo, std::string_view marker) {
  const size_t found = stablehlo.find(marker);
  if (found == std::string_view::npos) return {};
  const std::string_view rest = stablehlo.substr(found + marker.size());
  return rest.substr(0, rest.find('\n'));
}

}  // namespace

ModuleInterface interface_of(const Program& program) {
  if (!program.placement()) return {program.input_count(), replica_devices(program)};
  check(!program.has_collective(), "a tensor that is sharded over a mesh cannot join torch.distributed's collectives");
  return {program.input_count(), {}, program.placement()->mesh->device_ids};
}

ModuleInterface interface_of(std::string_view stablehlo) {
  const std::string_view header = stablehlo.substr(0, stablehlo.find('\n'));
  std::istringstream list{std::string(line_after(header, text(kDevicesAttribute, " = [")))};
  Dims devices;
  for (int64_t id = 0; list >> id; list.ignore()) devices.push_back(id);
  return {static_cast<size_t>(std::ranges::count(line_after(stablehlo, "@main("), '%')), devices};
}

}  // namespace systolic
