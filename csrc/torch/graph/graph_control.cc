#include "torch/graph/graph_control.h"

#include "ir/control.h"
#include "ir/elementwise.h"
#include "ir/reduce.h"
#include "ir/structure.h"
#include "ops/random/random_stream.h"
#include "torch/device/device.h"
#include "torch/device/generator.h"
#include "torch/graph/region.h"

namespace systolic::glue {
namespace {

using runtime::Checks;
using runtime::Lock;

Tensors all_dense_like(runtime::Device& tpu, const Tensors& models) {
  Tensors tensors;
  for (const at::TensorBase& model : models) tensors.push_back(dense_like(tpu, model));
  return tensors;
}

Value passes() { return constant(0, DType::u64); }

uint64_t draws_so_far() {
  const ops::RandomStream* stream = ops::RandomStream::current();
  check(stream != nullptr, "control flow can be recorded only inside a traced function");
  return stream->draws();
}

uint64_t generator_offset(c10::DeviceIndex index) { return draw_key(std::nullopt, index, 0).offset; }

}  // namespace

Tensors traced_cond(const at::TensorBase& predicate, const TensorFunction& if_true, const TensorFunction& if_false) {
  check(is_on_device(predicate), "the predicate is on ", predicate.device().str());
  runtime::Device& tpu = tpu_of(predicate.device());
  const Guarded<Region> yes = make_guarded<Region>(std::vector<Type>{});
  Tensors results = all_dense_like(tpu, run_in(*yes, if_true, {}));
  const Guarded<Region> no = make_guarded<Region>(std::vector<Type>{});
  run_in(*no, if_false, {});

  const Lock lock;
  Checks checks;
  for (const auto& [own, other] : {std::pair(yes.get(), no.get()), std::pair(no.get(), yes.get())}) {
    for (const auto& one : own->checks) {
      own->results.push_back(one->worst_offset);
      other->results.push_back(passes());
      checks.push_back(one);
    }
  }
  const Values outputs = branch(reshape(read(predicate), {}).to(DType::pred),
                                {no->tracer.finish(no->results), yes->tracer.finish(yes->results)}, {});
  write_all(results, outputs);
  tpu.pending().add_checks(checks_among(outputs, specs_of(checks)));
  return results;
}

Tensors traced_while(const Tensors& state, const TensorFunction& body) {
  runtime::Device& tpu = tpu_of(state.at(0).device());
  std::vector<Type> types;
  for (const at::TensorBase& tensor : state) types.push_back(type_of(tensor));
  const Guarded<Region> turn = make_guarded<Region>(types);
  const Tensors stand_ins = all_dense_like(tpu, state);
  {
    const Lock lock;
    write_all(stand_ins, turn->tracer.parameters());
  }
  const uint64_t draws = draws_so_far();
  run_in(*turn, body, stand_ins);
  check(draws_so_far() == draws, "the host cannot know how far a loop on the device moves the generator");
  Tensors results = all_dense_like(tpu, state);

  const Lock lock;
  Values first = read_all(state);
  for (const auto& one : turn->checks) {
    turn->results.push_back(one->worst_offset);
    first.push_back(passes());
  }
  const Function once = turn->tracer.finish(turn->results);
  const Values last = while_loop(
      first, [](const Values& now) { return now[0]; },
      [&](const Values& now) {
        Values next = call(once, Values(now.begin(), now.begin() + std::ssize(state)));
        check(next.size() == now.size(), "the loop's body changes the number of tensors that it carries");
        for (size_t i = state.size(); i < now.size(); ++i) next[i] = maximum(next[i], now[i]);
        return next;
      });
  write_all(results, last);
  tpu.pending().add_checks(checks_among(last, specs_of(turn->checks)));
  return results;
}

Tensors traced_scan(const Tensors& carried, const Tensors& sequences, const TensorFunction& step) {
  runtime::Device& tpu = tpu_of(sequences.at(0).device());
  std::vector<Type> types;
  for (const at::TensorBase& tensor : carried) types.push_back(type_of(tensor));
  for (const at::TensorBase& tensor : sequences) {
    check(tensor.size(0) > 0, "the sequences are empty");
    types.push_back({type_of(tensor).dtype, type_of(tensor).shape.from(1)});
  }
  const Guarded<Region> turn = make_guarded<Region>(types);
  const Tensors stand_ins = new_tensors(tpu, turn->tracer.parameters());
  const uint64_t draws = draws_so_far();
  const size_t count = run_in(*turn, step, stand_ins).size();
  check(draws_so_far() == draws, "every turn of a loop on the device would make the same draws");

  const Guarded<Values> results = make_guarded<Values>();
  {
    const Lock lock;
    for (const auto& one : turn->checks) turn->results.push_back(one->worst_offset);
    const Function once = turn->tracer.finish(turn->results);
    *results = scan(read_all(carried), read_all(sequences), false, [&](const Values& now) { return call(once, now); });
    for (Value& offsets : std::span(*results).subspan(count)) offsets = reduce(Combiner::max, offsets, {0});
    tpu.pending().add_checks(checks_among(*results, specs_of(turn->checks)));
    results->resize(count);
  }
  return new_tensors(tpu, *results);
}

// Whole storages go through, so that each result can be the very same view.
Tensors behind_barrier(const Tensors& tensors) {
  runtime::Device& tpu = tpu_of(tensors.at(0).device());
  std::vector<c10::Storage> storages;
  {
    const Lock lock;
    Values written;
    for (const at::TensorBase& tensor : tensors) {
      if (Value contents = contents_of(tensor); contents.defined()) written.push_back(std::move(contents));
    }
    const Values held = barrier(written);
    auto next = held.begin();
    for (const at::TensorBase& tensor : tensors) {
      storages.push_back(
          new_storage(tpu, tensor.storage().nbytes(), contents_of(tensor).defined() ? *next++ : Value()));
    }
  }
  Tensors results;
  for (size_t i = 0; i < tensors.size(); ++i) results.push_back(Geometry::of(tensors[i]).on(storages[i]));
  return results;
}

at::TensorBase next_draw(runtime::Device& tpu) {
  at::TensorBase place = new_tensor(tpu, c10::kUInt64, {2}, {1});
  const Lock lock;
  if (const ops::RandomStream* stream = ops::RandomStream::current()) {
    write(place, stack({stream->seed(), stream->offset()}, 0));
  } else {
    const ops::RandomKey key = draw_key(std::nullopt, static_cast<c10::DeviceIndex>(tpu.index()), 0);
    write(place, stack({input(key.seed, DType::u64), input(key.offset, DType::u64)}, 0));
  }
  return place;
}

void redraw(const at::TensorBase& place, const std::function<void()>& body) {
  Guarded<ops::RandomStream> stream;
  {
    const Lock lock;
    const auto word = [&](int64_t i) { return slice_at(read(place), 0, i); };
    stream = make_guarded<ops::RandomStream>(word(0), word(1));
  }
  const uint64_t offset = generator_offset(place.device().index());
  body();
  check_implemented(generator_offset(place.device().index()) == offset,
                    "a random op that runs on the CPU cannot be recomputed under torch.compile; move it out of the "
                    "checkpointed region");
}

}  // namespace systolic::glue
