// What happens to an op that has no lowering.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <set>

#include "base/hash.h"
#include "base/words.h"
#include "runtime/trace_scope.h"
#include "torch/device/device.h"
#include "torch/device/errors.h"
#include "torch/device/generator.h"
#include "torch/device/tensors.h"
#include "torch/dispatch/adapter.h"
#include "torch/kernels/kernels.h"

namespace systolic::glue {
namespace {

using at::Tensor;
using c10::IValue;

void count_and_warn(const std::string& name) {
  TORCH_CHECK_NOT_IMPLEMENTED(!the_runtime().settings.forbid_fallback, name,
                              " has no lowering for these arguments, and TORCH_TPU_FALLBACK=error forbids running it "
                              "on the CPU; move its inputs with .cpu(), or unset the variable");
  static auto* warned = new std::set<std::string>;
  bool is_first = false;
  the_runtime().counts.update([&](exec::Stats& stats) {
    ++stats.fallbacks[name];
    is_first = warned->insert(name).second;
  });
  the_runtime().events.report(runtime::Fallback{name});
  the_runtime().events.deliver();
  if (is_first) {
    TORCH_WARN(name,
               " runs on the CPU: it has no lowering for these arguments, so each call waits for the device and "
               "copies its tensors there and back. torch.tpu.stats() counts such calls");
  }
}

// Seeded from the device's stream, so that the device's seed and saved state govern these draws too.
at::Generator host_generator(const IValue& given, c10::DeviceIndex index) {
  const ops::RandomKey key = translating_errors({}, [&] { return draw_key(given.toOptional<at::Generator>(), index); });
  return at::detail::createCPUGenerator(mix(mix(0, key.seed), key.offset));
}

bool takes_generator(const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.type())->kind() == c10::TypeKind::GeneratorType;
}

void copy_back(const IValue& on_device, const IValue& on_host) {
  std::vector<Tensor> sources;
  for_each_tensor(on_host, [&](const Tensor& source) { sources.push_back(source); });
  auto source = sources.begin();
  for_each_tensor(on_device, [&](const Tensor& target) {
    if (is_on_device(target)) {
      if (target.sizes() != source->sizes()) target.resize_(source->sizes());
      target.copy_(*source);
    }
    ++source;
  });
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.operator_name(),
      ": the tpu device holds only dense tensors, and sparse ones as far as an embedding's "
      "gradient needs; use .to_dense(), .dequantize() or .to_padded_tensor() first, or keep the tensor on the CPU");
}

// ATen's device-neutral kernels, or the fallback, would make such tensors, which would then be refused only when used.
void refuse_by_name(c10::DispatchKey key, std::string_view names) {
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const std::string_view name : words_of(names))
    aten.impl(std::string(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

}  // namespace

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), op.operator_name(),
                              " has a kernel neither for the tpu device nor for the CPU");
  translating_errors(op.operator_name().name, runtime::TraceScope::refuse_host_read);
  const std::vector<IValue> arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device(kTpu, static_cast<c10::DeviceIndex>(tpu_of(device_of(arguments)).index()));
  count_and_warn(c10::toString(op.operator_name()));

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<IValue> on_host;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const IValue& argument = arguments[i];
    if (takes_generator(schema.arguments()[i])) {
      on_host.emplace_back(host_generator(argument, device.index()));
    } else {
      on_host.push_back(argument.isDevice() ? c10::Device(c10::kCPU)
                                            : with_tensors(argument, [](const Tensor& one) { return one.cpu(); }));
    }
  }
  torch::jit::Stack results = on_host;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &results);

  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite()) copy_back(arguments[i], on_host[i]);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const std::optional<size_t> aliased = aliased_argument(schema, i);
    TORCH_CHECK_NOT_IMPLEMENTED(!aliased || schema.arguments()[*aliased].alias_info()->isWrite(), op.operator_name(),
                                " returns a view, which cannot be made on the CPU for a tensor on the tpu device");
    stack->push_back(aliased ? arguments[*aliased]
                             : with_tensors(results[i], [&](const Tensor& one) { return one.to(device); }));
  }
}

void register_fallback() {
  const auto for_all_ops = [](c10::DispatchKey key, torch::CppFunction kernel) {
    (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__))->fallback(std::move(kernel));
  };
  for_all_ops(c10::DispatchKey::PrivateUse1, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  for (const auto key : {c10::DispatchKey::SparsePrivateUse1, c10::DispatchKey::SparseCsrPrivateUse1,
                         c10::DispatchKey::QuantizedPrivateUse1, c10::DispatchKey::NestedTensorPrivateUse1}) {
    for_all_ops(key, torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
  }
  refuse_by_name(c10::DispatchKey::PrivateUse1,
                 "_to_sparse _to_sparse.sparse_dim _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc "
                 "_nested_tensor_from_tensor_list _nested_view_from_buffer _nested_from_padded");
  refuse_by_name(c10::DispatchKey::SparseCsrPrivateUse1,
                 "_sparse_compressed_tensor_unsafe _sparse_compressed_tensor_with_dims "
                 "sparse_compressed_tensor.comp_plain_value sparse_compressed_tensor.comp_plain_value_size");
}

}  // namespace systolic::glue
