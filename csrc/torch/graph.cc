#include "torch/graph.h"

#include <unordered_map>

#include "ir/control.h"
#include "ir/printer.h"
#include "ir/structure.h"
#include "ops/random_stream.h"
#include "runtime/events.h"
#include "runtime/recording.h"
#include "torch/generator.h"
#include "torch/origins.h"
#include "torch/stack_call.h"
#include "tuning/float_semantics.h"

namespace systolic::glue {
namespace {

using runtime::Lock;

Value parameter(Type type) { return make_node(Op::parameter, std::move(type)); }

// Whether a view of the stand-in is the same view of the argument, but for the argument's offset.
bool carries_over(const at::TensorBase& view, const at::TensorBase& argument) {
  return is_on_device(argument) && argument.is_non_overlapping_and_dense() && !argument.is_conj() &&
         !argument.is_neg() && view.itemsize() == argument.itemsize();
}

}  // namespace

// What is in force on this thread while a function runs on its stand-ins.
struct Tracing {
  // Every parameter is left for the Tracer to find as a capture, so that one that is never used is no input.
  Tracer tracer{{}};
  Value seed = parameter({DType::u64, {}});
  Value offset = parameter({DType::u64, {}});
  ops::RandomStream stream{seed, offset};
  runtime::Recording recording;
  Values parameters;

  // Gives the stand-in a parameter whose axes are in `order`.
  void declare(const at::TensorBase& stand_in, const Dims& order) {
    const Type type = type_of(stand_in);
    parameters.push_back(parameter({type.dtype, pick(type.shape, order)}));
    if (type.numel() > 0) place_of(stand_in).cell->set_contents(parameters.back());
  }

  // The positions of the stand-ins that have been written to, whose values are appended to `outputs`.
  std::vector<size_t> collect_overwritten(const Tensors& stand_ins, Values& outputs) const {
    std::vector<size_t> positions;
    for (size_t i = 0; i < stand_ins.size(); ++i) {
      if (stand_ins[i].numel() == 0 || contents_of(stand_ins[i]).node() == parameters[i].node()) continue;
      positions.push_back(i);
      outputs.push_back(read(stand_ins[i]));
    }
    return positions;
  }

  // The function's own numbers are the same at every call, so XLA may as well know them.
  Function finish(const Values& outputs) const {
    for (const Value& capture : tracer.finish(outputs).captures) {
      if (capture.op() == Op::number) capture.node()->op = Op::constant;
    }
    return tracer.finish(outputs);
  }
};

struct TracedGraph::Scope : Tracing {};

TracedGraph::TracedGraph(runtime::Queue& queue, const Tensors& arguments, const TensorFunction& function,
                         size_t op_count)
    : queue_(queue), op_count_(std::max<size_t>(op_count, 1)) {
  const Guarded<Scope> scope = make_guarded<Scope>();
  Tensors stand_ins;
  for (const at::TensorBase& argument : arguments) {
    check(is_on_device(argument) ? argument.get_device() == queue.index() : argument.is_cpu() && argument.dim() == 0,
          "a graph for tpu:", queue.index(), " was given ", type_of(argument), " on ", argument.device().str());
    const at::TensorBase& stand_in = stand_ins.emplace_back(dense_like(queue, argument));
    axis_orders_.push_back(views::View{type_of(stand_in), dims_of(stand_in.strides())}.memory_order());
    const Lock lock;
    scope->declare(stand_in, axis_orders_.back());
  }
  const Tensors results = function(stand_ins);

  const Lock lock;
  Values outputs;
  place_results(arguments, stand_ins, results, outputs);
  size_t result = outputs.size();
  for (const size_t argument : scope->collect_overwritten(stand_ins, outputs)) {
    overwrites_.push_back({argument, result++});
  }
  for (runtime::Check& one : scope->recording.checks) outputs.push_back(std::move(one.excess));
  checks_ = std::move(scope->recording.checks);
  draws_ = scope->stream.draws();
  Function traced = scope->finish(outputs);
  find_sources(*scope, traced.captures);
  function_ = {std::move(traced.program), {}, std::move(traced.result_types)};
}

void TracedGraph::describe(const at::TensorBase& argument, std::vector<int64_t>& signature) {
  signature.insert(signature.end(), {static_cast<int64_t>(argument.scalar_type()), argument.get_device(),
                                     (argument.is_conj() ? 2 : 0) + (argument.is_neg() ? 1 : 0), argument.dim()});
  signature.insert(signature.end(), argument.sizes().begin(), argument.sizes().end());
  signature.insert(signature.end(), argument.strides().begin(), argument.strides().end());
}

void TracedGraph::place_results(const Tensors& arguments, const Tensors& stand_ins, const Tensors& results,
                                Values& outputs) {
  const auto identity = [](const at::TensorBase& tensor) { return tensor.storage().unsafeGetStorageImpl(); };
  std::unordered_map<const c10::StorageImpl*, size_t> given;
  std::unordered_map<const c10::StorageImpl*, size_t> made;
  for (size_t i = 0; i < stand_ins.size(); ++i) given.emplace(identity(stand_ins[i]), i);
  for (const at::TensorBase& result : results) {
    check(is_on_device(result) && !result._is_zerotensor(), "a graph's result is not a plain tensor on the tpu device");
    if (const auto argument = given.find(identity(result)); argument != given.end()) {
      if (!carries_over(result, arguments[argument->second])) misplaced_views_.push_back(results_.size());
      results_.push_back({Geometry::of(result), true, argument->second});
      continue;
    }
    const auto [storage, is_new] = made.emplace(identity(result), storages_.size());
    results_.push_back({Geometry::of(result), false, storage->second});
    if (!is_new) continue;
    storages_.push_back({result.storage().nbytes(), std::nullopt});
    if (Value contents = contents_of(result); contents.defined()) {
      storages_.back().result = outputs.size();
      outputs.push_back(std::move(contents));
    }
  }
}

void TracedGraph::find_sources(const Scope& scope, const Values& captures) {
  std::unordered_map<const Node*, Source> known{{scope.seed.node(), {Source::kSeed, 0}},
                                                {scope.offset.node(), {Source::kOffset, 0}}};
  for (size_t i = 0; i < scope.parameters.size(); ++i) known[scope.parameters[i].node()] = {Source::kArgument, i};
  for (const Value& capture : captures) {
    if (const auto found = known.find(capture.node()); found != known.end()) {
      sources_.push_back(found->second);
      continue;
    }
    check(capture.is_computed(), "a traced function used a tensor that is not among its arguments");
    sources_.push_back({Source::kUploaded, uploaded_.size()});
    uploaded_.push_back(capture.node()->buffer);
  }
}

Values TracedGraph::gather_inputs(const Tensors& arguments) const {
  const ops::RandomKey key = draw_key(std::nullopt, static_cast<c10::DeviceIndex>(queue_.index()), draws_);
  const auto fetch = [&](const Source& source) {
    switch (source.kind) {
      case Source::kSeed: return input(key.seed, DType::u64);
      case Source::kOffset: return input(key.offset, DType::u64);
      case Source::kUploaded: return buffer_value(uploaded_[source.index]->type(), uploaded_[source.index]);
      case Source::kArgument: break;
    }
    const at::TensorBase& argument = arguments[source.index];
    if (argument.is_cpu()) return input(element_of(argument, 0), dtype_of(argument.scalar_type()));
    return transpose(read(argument), axis_orders_[source.index]);
  };
  Values inputs;
  inputs.reserve(sources_.size());
  for (const Source& source : sources_) inputs.push_back(fetch(source));
  return inputs;
}

Tensors TracedGraph::call(const Tensors& arguments) const {
  std::vector<c10::Storage> storages;
  storages.reserve(storages_.size());
  {
    const runtime::Span span("tpu::record_graph");
    const OpLock lock("compiled_graph");
    Uses uses;
    for (const at::TensorBase& argument : arguments) uses.add(argument);
    uses.begin_op(queue_, function_.program->hash(), op_count_);
    const Values outputs = systolic::call(function_, gather_inputs(arguments));
    for (const NewStorage& storage : storages_) {
      storages.push_back(new_storage(queue_, storage.bytes, storage.result ? outputs[*storage.result] : Value()));
    }
    for (const Overwrite& overwrite : overwrites_) write(arguments[overwrite.argument], outputs[overwrite.result]);
    add_checks(queue_, checks_, outputs);
  }
  queue_.end_op();
  Tensors results;
  results.reserve(results_.size());
  for (const Result& result : results_) {
    if (result.is_view_of_argument) {
      const at::TensorBase& base = arguments[result.storage];
      results.push_back(result.geometry.on(base.storage(), base.storage_offset()));
    } else {
      results.push_back(result.geometry.on(storages[result.storage]));
    }
  }
  return results;
}

ExportedFunction export_function(runtime::Queue& queue, const Tensors& arguments, size_t weight_count,
                                 const TensorFunction& function) {
  const Guarded<Tracing> scope = make_guarded<Tracing>();
  Tensors stand_ins;
  for (const at::TensorBase& argument : arguments) {
    const Dims strides = contiguous_strides(dims_of(argument.sizes()));
    stand_ins.push_back(new_tensor(queue, argument.scalar_type(), argument.sizes(), array_ref(strides)));
    const Lock lock;
    scope->declare(stand_ins.back(), range(argument.dim()));
  }
  const Tensors results = function(stand_ins);

  ExportedFunction exported;
  const Lock lock;
  Values outputs = read_all(results);
  exported.overwritten = scope->collect_overwritten(stand_ins, outputs);
  Values inputs = scope->parameters;
  for (const Value& capture : scope->finish(outputs).captures) {
    check(capture.node() != scope->seed.node() && capture.node() != scope->offset.node(),
          "the module draws random numbers, but an exported program has no generator; call its eval(), or pass the "
          "noise in as an input");
    if (capture.op() == Op::parameter) continue;
    inputs.insert(inputs.begin() + static_cast<int64_t>(weight_count + exported.constants.size()), capture);
    exported.constants.push_back(new_tensor(queue, scalar_type_of(capture.dtype()), array_ref(capture.shape()),
                                            array_ref(contiguous_strides(capture.shape()))));
    write(exported.constants.back(), capture);
  }
  const std::vector<Node*> roots = nodes_of(outputs);
  exported.stablehlo =
      to_stablehlo(*tuning::with_exact_floats(Program(Graph(roots, nodes_of(inputs)), roots)), /*locations=*/false);
  return exported;
}

}  // namespace systolic::glue
