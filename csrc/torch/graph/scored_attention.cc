#include "torch/graph/scored_attention.h"

#include "ops/nn/tiled_attention.h"
#include "torch/device/device.h"
#include "torch/dispatch/stack_call.h"
#include "torch/graph/region.h"

namespace systolic::glue {
namespace {

using ops::Tile;
using ops::TiledAttention;

// The scoring functions, traced for one attention's tiles.
class TracedScoring {
 public:
  TracedScoring(const Tensors& inputs, double scale, const ScoringFunctions& functions)
      : tpu_(tpu_of(inputs.at(0).device())) {
    {
      const runtime::Lock lock;
      *values_ = read_all(inputs);
      tiled_->emplace((*values_)[0], (*values_)[1], (*values_)[2], scale, TiledAttention::kSparseSide,
                      current_precision());
      grouped_ = (*tiled_)->tile_type();
    }
    const Dims& sizes = grouped_.shape;
    arguments_ = {{grouped_.dtype, {sizes[0], sizes[1] * sizes[2], sizes[3], sizes[4]}},
                  {DType::s32, {sizes[3]}},
                  {DType::s32, {sizes[4]}}};
    visible_keys_ = traced(functions.visible_keys, {arguments_[1]});
    modify_ = traced(functions.modify, arguments_);
  }

  Tensors forward() {
    const Guarded<Values> outputs = make_guarded<Values>();
    {
      const runtime::Lock lock;
      for (const auto& one : modify_->checks) modify_->results.push_back(one->worst_offset);
      ops::Scoring scoring = forward_scoring();
      scoring.check_count = modify_->checks.size();
      const auto results = (*tiled_)->forward(scoring);
      *outputs = {results.output, results.log_totals, results.peaks};
      outputs->insert(outputs->end(), results.worst_offsets.begin(), results.worst_offsets.end());
      tpu_.pending().add_checks(checks_among(*outputs, specs_of(modify_->checks)));
      outputs->resize(3);
    }
    return new_tensors(tpu_, *outputs);
  }

  Tensors backward(const TensorFunction& modify_backward) {
    arguments_.push_back(arguments_[0]);
    const Guarded<Region> region = traced(modify_backward, arguments_);
    const Guarded<Values> grads = make_guarded<Values>();
    {
      const runtime::Lock lock;
      const Function function = region->tracer.finish(region->results);
      ops::Scoring scoring = forward_scoring();
      scoring.other_gradients.assign(function.result_types.begin() + 1, function.result_types.end());
      scoring.modify_backward = [&](const Value& scores, const Value& grad, const Tile& queries, const Tile& keys) {
        return regrouped(call(function, {by_head(scores), queries.positions(), keys.positions(), by_head(grad)}));
      };
      const Values& given = *values_;
      *grads = (*tiled_)->backward(scoring, given.at(3), given.at(4), given.at(5), given.at(6));
    }
    return new_tensors(tpu_, *grads);
  }

 private:
  Guarded<Region> traced(const TensorFunction& function, const std::vector<Type>& types) {
    Guarded<Region> region = make_guarded<Region>(types);
    run_in(*region, function, new_tensors(tpu_, region->tracer.parameters()));
    return region;
  }

  Value by_head(const Value& scores) const { return reshape(scores, arguments_[0].shape); }

  Values regrouped(Values results) const {
    results[0] = reshape(broadcast_to(results[0], arguments_[0].shape), grouped_.shape).to(grouped_.dtype);
    return results;
  }

  ops::Scoring forward_scoring() const {
    ops::Scoring scoring;
    scoring.visible_keys = [function = visible_keys_->tracer.finish(visible_keys_->results)](const Tile& queries) {
      return call(function, {queries.positions()})[0];
    };
    scoring.modify = [this, function = modify_->tracer.finish(modify_->results)](
                         const Value& scores, const Tile& queries, const Tile& keys) {
      return regrouped(call(function, {by_head(scores), queries.positions(), keys.positions()}));
    };
    return scoring;
  }

  runtime::Device& tpu_;
  Guarded<Values> values_ = make_guarded<Values>();
  Guarded<std::optional<TiledAttention>> tiled_ = make_guarded<std::optional<TiledAttention>>();
  Type grouped_;
  std::vector<Type> arguments_;
  Guarded<Region> visible_keys_;
  Guarded<Region> modify_;
};

}  // namespace

Tensors scored_attention(const Tensors& inputs, double scale, const ScoringFunctions& functions) {
  return TracedScoring(inputs, scale, functions).forward();
}

Tensors scored_attention_backward(const Tensors& inputs, double scale, const ScoringFunctions& functions,
                                  const TensorFunction& modify_backward) {
  return TracedScoring(inputs, scale, functions).backward(modify_backward);
}

}  // namespace systolic::glue
