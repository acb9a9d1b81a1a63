// A PJRT plugin for the XLA in the jaxlib that pins our libtpu. jaxlib exports no PJRT API and needs a later Python
// than ours, so the calls go to a worker process, worker.py.
//
// It calls itself a TPU, so that it gets a TPU's programs and options, but XLA's CPU backend compiles and runs them.
// TORCH_TPU_CPU_DEVICES sets how many devices it has. Each call ends before it returns, so every event is ready.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <memory>

#include "connection.h"
#include "pjrt/protobuf.h"

struct PJRT_DeviceDescription {
  int64_t id;
  std::string kind;
};
struct PJRT_Device {
  PJRT_DeviceDescription description;
};
struct PJRT_Client {
  gate::Connection worker;
  std::string version;
  std::vector<PJRT_Device> devices;
  std::vector<PJRT_Device*> addresses;
};
struct PJRT_Buffer {
  PJRT_Client* client;
  int64_t handle;
  std::atomic<bool> is_deleted = false;
};
struct PJRT_Executable {
  PJRT_Client* client;
  int64_t handle;
  std::vector<size_t> output_ranks;
  gate::Integers output_sizes;
  // Of the code, the arguments, the outputs, the aliases and the temporaries.
  gate::Integers bytes;
};
struct PJRT_LoadedExecutable {
  PJRT_Executable executable;
};
struct PJRT_SerializedExecutable {
  std::string bytes;
};
struct PJRT_Event {};

namespace gate {
namespace {

PJRT_Event ready;

void require(bool condition, const char* message) {
  if (!condition) throw PJRT_Error{PJRT_Error_Code_INVALID_ARGUMENT, message};
}

void create_client(PJRT_Client_Create_Args& args) {
  const char* wanted = std::getenv("TORCH_TPU_CPU_DEVICES");
  const int64_t count = wanted != nullptr && *wanted != '\0' ? std::strtoll(wanted, nullptr, 10) : 1;
  require(count > 0, "TORCH_TPU_CPU_DEVICES must be a whole number from 1");
  auto client = std::make_unique<PJRT_Client>();
  const auto reply = client->worker.ask({"start", packed(count)});
  client->version = reply[0];
  for (int64_t id = 0; id < count; ++id) client->devices.push_back({{id, reply[1]}});
  for (PJRT_Device& device : client->devices) client->addresses.push_back(&device);
  args.client = client.release();
}

void upload(PJRT_Client_BufferFromHostBuffer_Args& args) {
  // NumPy's name, and the bytes of an element.
  static const std::map<PJRT_Buffer_Type, std::pair<std::string_view, size_t>> kTypes{
      {PJRT_Buffer_Type_PRED, {"bool", 1}},          {PJRT_Buffer_Type_U8, {"uint8", 1}},
      {PJRT_Buffer_Type_U16, {"uint16", 2}},         {PJRT_Buffer_Type_U32, {"uint32", 4}},
      {PJRT_Buffer_Type_U64, {"uint64", 8}},         {PJRT_Buffer_Type_S8, {"int8", 1}},
      {PJRT_Buffer_Type_S16, {"int16", 2}},          {PJRT_Buffer_Type_S32, {"int32", 4}},
      {PJRT_Buffer_Type_S64, {"int64", 8}},          {PJRT_Buffer_Type_F8E4M3FN, {"float8_e4m3fn", 1}},
      {PJRT_Buffer_Type_F8E5M2, {"float8_e5m2", 1}}, {PJRT_Buffer_Type_F16, {"float16", 2}},
      {PJRT_Buffer_Type_BF16, {"bfloat16", 2}},      {PJRT_Buffer_Type_F32, {"float32", 4}},
      {PJRT_Buffer_Type_F64, {"float64", 8}},        {PJRT_Buffer_Type_C64, {"complex64", 8}},
      {PJRT_Buffer_Type_C128, {"complex128", 16}}};
  require(kTypes.contains(args.type) && args.num_byte_strides == 0, "the gate takes no such type, and no strides");
  auto [name, bytes] = kTypes.at(args.type);
  const std::span sizes(args.dims, args.num_dims);
  for (const int64_t size : sizes) bytes *= size;
  const auto reply = args.client->worker.ask({"upload", name, packed(sizes), packed(args.device->description.id),
                                              std::string_view(static_cast<const char*>(args.data), bytes)});
  args.buffer = new PJRT_Buffer{args.client, integers(reply[0])[0]};
  args.done_with_host_buffer = &ready;
}

void download(PJRT_Buffer_ToHostBuffer_Args& args) {
  const std::string bytes = std::move(args.src->client->worker.ask({"download", packed(args.src->handle)})[0]);
  // XLA would fill the start of a larger one, which hides a tile that was taken for the whole array.
  require(bytes.size() == args.dst_size, "the destination's size is not the buffer's");
  bytes.copy(static_cast<char*>(args.dst), bytes.size());
  args.event = &ready;
}

void copy(PJRT_Buffer_CopyToDevice_Args& args) {
  PJRT_Client* client = args.buffer->client;
  const auto reply = client->worker.ask({"copy", packed(args.buffer->handle), packed(args.dst_device->description.id)});
  args.dst_buffer = new PJRT_Buffer{client, integers(reply[0])[0]};
}

PJRT_LoadedExecutable* executable_from(PJRT_Client* client, std::vector<std::string_view> request) {
  const auto reply = client->worker.ask(std::move(request));
  const Integers ranks = integers(reply[1]);
  return new PJRT_LoadedExecutable{
      {client, integers(reply[0])[0], {ranks.begin(), ranks.end()}, integers(reply[2]), integers(reply[3])}};
}

void execute(PJRT_LoadedExecutable_Execute_Args& args) {
  const PJRT_Executable& executable = args.executable->executable;
  std::vector<PJRT_Buffer*> inputs;
  for (PJRT_Buffer* const* list : std::span(args.argument_lists, args.num_devices))
    inputs.insert(inputs.end(), list, list + args.num_args);
  Integers handles;
  for (const PJRT_Buffer* input : inputs) handles.push_back(input->handle);
  const std::span withheld(args.options->non_donatable_input_indices, args.options->num_non_donatable_input_indices);
  const std::string_view device = args.execute_device != nullptr ? packed(args.execute_device->description.id) : "";
  const auto reply =
      executable.client->worker.ask({"execute", packed(executable.handle), device, packed(handles), packed(withheld)});

  const Integers outputs = integers(reply[0]);
  const size_t count = executable.output_ranks.size();
  require(outputs.size() == count * args.num_devices, "the program is for another number of devices");
  for (size_t i = 0; i < outputs.size(); ++i)
    args.output_lists[i / count][i % count] = new PJRT_Buffer{executable.client, outputs[i]};
  const Integers consumed = integers(reply[1]);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i]->is_deleted = consumed[i] != 0;
  std::fill_n(args.device_complete_events, args.num_devices, &ready);
}

// A call with no room for the code asks for its size.
void optimized_program(PJRT_Executable_OptimizedProgram_Args& args) {
  constexpr std::string_view kFormat = "hlo_with_config";
  const auto reply = args.executable->client->worker.ask({"module", packed(args.executable->handle)});
  const std::string code = systolic::pjrt::Message().string(1, reply[0]).bytes();
  PJRT_Program& program = *args.program;
  if (program.code != nullptr) {
    require(program.code_size >= code.size(), "too little room for the code");
    code.copy(program.code, code.size());
  }
  program.code_size = code.size();
  program.format = kFormat.data();
  program.format_size = kFormat.size();
}

void serialize(PJRT_Executable_Serialize_Args& args) {
  auto reply = args.executable->client->worker.ask({"serialize", packed(args.executable->handle)});
  args.serialized_executable = new PJRT_SerializedExecutable{std::move(reply[0])};
  args.serialized_executable_deleter = [](PJRT_SerializedExecutable* one) { delete one; };
  args.serialized_bytes = args.serialized_executable->bytes.data();
  args.serialized_bytes_size = args.serialized_executable->bytes.size();
}

void give(std::string_view text, const char*& data, size_t& size) {
  data = text.data();
  size = text.size();
}

// Sets a function of `api` to statements that use `args`, and returns what they throw.
#define SERVE(function, ...)                                   \
  api.function = [](function##_Args* pointer) -> PJRT_Error* { \
    [[maybe_unused]] auto& args = *pointer;                    \
    try {                                                      \
      __VA_ARGS__;                                             \
    } catch (const PJRT_Error& error) {                        \
      return new PJRT_Error(error);                            \
    }                                                          \
    return nullptr;                                            \
  }

void serve_errors_and_events(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) { delete args->error; };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    give(args->error->message, args->message, args->message_size);
  };
  SERVE(PJRT_Error_GetCode, args.code = args.error->code);
  SERVE(PJRT_Event_IsReady, args.is_ready = true);
  SERVE(PJRT_Event_OnReady, args.callback(nullptr, args.user_arg));
  SERVE(PJRT_Event_Await);
  SERVE(PJRT_Event_Destroy);
}

void serve_client(PJRT_Api& api) {
  SERVE(PJRT_Plugin_Initialize);
  SERVE(PJRT_Client_Create, create_client(args));
  SERVE(PJRT_Client_Destroy, delete args.client);
  SERVE(PJRT_Client_PlatformName, give("tpu", args.platform_name, args.platform_name_size));
  SERVE(PJRT_Client_PlatformVersion, give(args.client->version, args.platform_version, args.platform_version_size));
  SERVE(PJRT_Client_Devices, args.devices = args.client->addresses.data(),
        args.num_devices = args.client->addresses.size());
  SERVE(PJRT_Client_AddressableDevices, args.addressable_devices = args.client->addresses.data(),
        args.num_addressable_devices = args.client->addresses.size());
  SERVE(PJRT_Device_GetDescription, args.device_description = &args.device->description);
  SERVE(PJRT_DeviceDescription_Id, args.id = args.device_description->id);
  SERVE(PJRT_DeviceDescription_Kind, give(args.device_description->kind, args.device_kind, args.device_kind_size));
  SERVE(PJRT_DeviceDescription_ProcessIndex, args.process_index = 0);
  SERVE(PJRT_DeviceDescription_Attributes, args.num_attributes = 0);
}

void serve_buffers(PJRT_Api& api) {
  SERVE(PJRT_Client_BufferFromHostBuffer, upload(args));
  SERVE(PJRT_Buffer_ToHostBuffer, download(args));
  SERVE(PJRT_Buffer_CopyToDevice, copy(args));
  SERVE(PJRT_Buffer_ReadyEvent, args.event = &ready);
  SERVE(PJRT_Buffer_IsDeleted, args.is_deleted = args.buffer->is_deleted);
  SERVE(PJRT_Buffer_Destroy, args.buffer->client->worker.free(args.buffer->handle), delete args.buffer);
}

void serve_executables(PJRT_Api& api) {
  SERVE(PJRT_Client_Compile,
        args.executable = executable_from(args.client, {"compile",
                                                        {args.program->code, args.program->code_size},
                                                        {args.compile_options, args.compile_options_size}}));
  SERVE(PJRT_Executable_DeserializeAndLoad,
        args.loaded_executable =
            executable_from(args.client, {"load", {args.serialized_executable, args.serialized_executable_size}}));
  SERVE(PJRT_LoadedExecutable_Execute, execute(args));
  SERVE(PJRT_LoadedExecutable_Destroy,
        args.executable->executable.client->worker.free(args.executable->executable.handle), delete args.executable);
  // As in XLA's CPU plugin, the executable only points into the loaded one.
  SERVE(PJRT_LoadedExecutable_GetExecutable, args.executable = &args.loaded_executable->executable);
  SERVE(PJRT_Executable_Destroy);
  SERVE(PJRT_Executable_Serialize, serialize(args));
  SERVE(PJRT_Executable_OptimizedProgram, optimized_program(args));
  SERVE(PJRT_Executable_OutputDimensions, args.num_outputs = args.executable->output_ranks.size(),
        args.dim_sizes = args.executable->output_ranks.data(), args.dims = args.executable->output_sizes.data());
  SERVE(PJRT_Executable_GetCompiledMemoryStats, const Integers& bytes = args.executable->bytes;
        args.generated_code_size_in_bytes = bytes[0], args.argument_size_in_bytes = bytes[1],
        args.output_size_in_bytes = bytes[2], args.alias_size_in_bytes = bytes[3], args.temp_size_in_bytes = bytes[4]);
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  static PJRT_Api api{.struct_size = PJRT_Api_STRUCT_SIZE,
                      .pjrt_api_version = {.struct_size = PJRT_Api_Version_STRUCT_SIZE,
                                           .major_version = PJRT_API_MAJOR,
                                           .minor_version = PJRT_API_MINOR}};
  serve_errors_and_events(api);
  serve_client(api);
  serve_buffers(api);
  serve_executables(api);
  return &api;
}

}  // namespace gate
