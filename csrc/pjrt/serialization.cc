// Executables as bytes, and what must match for a client to load them.
#include <link.h>

#include <fstream>

#include "base/digest.h"
#include "pjrt/client.h"
#include "pjrt/description.h"
#include "pjrt/plugin.h"

namespace systolic::pjrt {
namespace {

struct Library {
  uintptr_t address_inside;
  std::string path;
  std::string build_id;
};

std::string_view build_id_among(std::string_view notes, size_t alignment) {
  const auto aligned = [&](size_t size) { return (size + alignment - 1) / alignment * alignment; };
  while (notes.size() >= sizeof(ElfW(Nhdr))) {
    const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(notes.data());
    const size_t contents = aligned(sizeof *note + note->n_namesz);
    if (contents + note->n_descsz > notes.size()) break;
    if (note->n_type == NT_GNU_BUILD_ID && notes.substr(sizeof *note).starts_with("GNU")) {
      return notes.substr(contents, note->n_descsz);
    }
    notes.remove_prefix(std::min(aligned(contents + note->n_descsz), notes.size()));
  }
  return {};
}

int describe_if_wanted(dl_phdr_info* loaded, size_t, void* wanted) {
  Library& library = *static_cast<Library*>(wanted);
  const std::span segments(loaded->dlpi_phdr, loaded->dlpi_phnum);
  const auto holds_address = [&](const auto& segment) {
    return segment.p_type == PT_LOAD && library.address_inside - loaded->dlpi_addr - segment.p_vaddr < segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_address)) return 0;
  library.path = loaded->dlpi_name;
  for (const auto& segment : segments) {
    if (segment.p_type != PT_NOTE) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* notes = reinterpret_cast<const char*>(loaded->dlpi_addr + segment.p_vaddr);
    library.build_id += build_id_among({notes, segment.p_memsz}, segment.p_align == 8 ? 8 : 4);
  }
  return 1;
}

// A version string is not enough: the CPU plugin's is just "cpu".
std::string build_of(const Plugin& plugin) {
  Library library{reinterpret_cast<uintptr_t>(plugin.api().PJRT_Client_Compile)};
  dl_iterate_phdr(describe_if_wanted, &library);
  if (!library.build_id.empty()) return hex_digest(library.build_id);
  std::ifstream file(library.path, std::ios::binary);
  check(file.is_open(), "cannot read the PJRT plugin ", library.path, " to tell which build it is");
  std::string digests;
  for (std::string block(1 << 17, '\0'); file.read(block.data(), std::ssize(block)).gcount() > 0;) {
    digests += hex_digest(std::string_view(block).substr(0, file.gcount()));
  }
  return hex_digest(digests);
}

std::optional<std::string> serialized_topology(const Plugin& plugin, PJRT_Client* client) {
  const auto own = PJRT_CALL_IF_IMPLEMENTED(plugin, PJRT_Client_TopologyDescription, .client = client);
  if (!own) return std::nullopt;
  const auto found = PJRT_CALL_IF_IMPLEMENTED(plugin, PJRT_TopologyDescription_Serialize, .topology = own->topology);
  if (!found) return std::nullopt;
  const std::unique_ptr<PJRT_SerializedTopology, void (*)(PJRT_SerializedTopology*)> owner(
      found->serialized_topology, found->serialized_topology_deleter);
  return std::string(found->serialized_bytes, found->serialized_bytes_size);
}

// The compiler lays collectives out along the links of a slice, so slices of 2x8 and 4x4 need different executables.
// Where the plugin does not serialize its topology, the places of all hosts' devices stand for it.
std::string topology_of(const Plugin& plugin, PJRT_Client* client) {
  if (const auto serialized = serialized_topology(plugin, client)) return hex_digest(*serialized);
  const auto all = PJRT_CALL(plugin, PJRT_Client_Devices, .client = client);
  std::string places;
  for (PJRT_Device* device : std::span(all.devices, all.num_devices)) {
    const Attributes own =
        describe(plugin, PJRT_CALL(plugin, PJRT_Device_GetDescription, .device = device).device_description);
    for (const auto& [name, value] : own) {
      if (const auto* list = std::get_if<std::vector<int64_t>>(&value)) places += text(name, Dims(std::span(*list)));
      if (const auto* number = std::get_if<int64_t>(&value)) places += text(name, "=", *number);
    }
  }
  return hex_digest(places);
}

// glibc widens a new thread's heap by a system call for each page, and leaves it wide after it has been freed. Loading
// takes some 30 times the serialized size in small objects, so it pays to widen the heap in large steps first.
void widen_heap(size_t bytes) {
  // malloc would map larger pieces apart from the heap, and start a new heap at 64 MiB.
  constexpr size_t kPieceBytes = 120 << 10;
  constexpr size_t kMostBytes = 48 << 20;
  std::vector<std::unique_ptr<char[]>> pieces(std::min(bytes, kMostBytes) / kPieceBytes);
  for (auto& piece : pieces) piece = std::make_unique_for_overwrite<char[]>(kPieceBytes);
}

}  // namespace

std::string Executable::serialize() const {
  const Plugin& plugin = *handle_.get_deleter().plugin;
  const Handle<PJRT_Executable> program(
      PJRT_CALL(plugin, PJRT_LoadedExecutable_GetExecutable, .loaded_executable = handle_.get()).executable, {&plugin});
  const auto result = PJRT_CALL(plugin, PJRT_Executable_Serialize, .executable = program.get());
  const std::unique_ptr<PJRT_SerializedExecutable, void (*)(PJRT_SerializedExecutable*)> owner(
      result.serialized_executable, result.serialized_executable_deleter);
  return {result.serialized_bytes, result.serialized_bytes_size};
}

std::shared_ptr<Executable> Client::load(std::string_view serialized) const {
  widen_heap(32 * serialized.size());
  const auto loaded =
      PJRT_CALL(plugin_, PJRT_Executable_DeserializeAndLoad, .client = handle_.get(),
                .serialized_executable = serialized.data(), .serialized_executable_size = serialized.size());
  return std::make_shared<Executable>(plugin_, loaded.loaded_executable);
}

std::string Client::fingerprint() const {
  const auto version = PJRT_CALL(plugin_, PJRT_Client_PlatformVersion, .client = handle_.get());
  const auto device = PJRT_CALL(plugin_, PJRT_Device_GetDescription, .device = devices_.front().raw);
  const auto kind = PJRT_CALL(plugin_, PJRT_DeviceDescription_Kind, .device_description = device.device_description);
  std::string version_line(version.platform_version, version.platform_version_size);
  std::ranges::replace(version_line, '\n', ' ');
  // The CPU plugin's devices are threads, so a program serves however many of them there are.
  const std::string topology = platform_ == "cpu" ? "" : text("topology: ", topology_of(plugin_, handle_.get()), "\n");
  const PJRT_Api_Version& api = plugin_.api().pjrt_api_version;
  return text("platform: ", platform_, "\nplugin version: ", version_line, "\nplugin build: ", build_of(plugin_),
              "\nPJRT API: ", api.major_version, ".", api.minor_version,
              "\ndevice kind: ", std::string_view(kind.device_kind, kind.device_kind_size), "\n", topology);
}

}  // namespace systolic::pjrt
