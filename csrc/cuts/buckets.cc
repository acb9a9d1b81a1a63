#include "cuts/buckets.h"

#include <algorithm>

#include "base/hash.h"
#include "passes/padding/prediction.h"

namespace systolic::cuts {
namespace {

using padding::SizedProgram;

bool is_costly(const SizedProgram& sized, const Limits& limits) {
  const auto is_product = [](const padding::Step& step) {
    return step.instruction.op == Op::dot || step.instruction.op == Op::convolution;
  };
  return sized.steps.size() >= limits.costly_ops ||
         std::ranges::count_if(sized.steps, is_product) >= limits.costly_products;
}

// Whether the newest of `latest` begins a third round of the same few programs.
bool begins_third_round(const std::deque<uint64_t>& latest) {
  for (int64_t period = 1; 2 * period < std::ssize(latest); ++period) {
    if (std::equal(latest.begin(), latest.begin() + period + 1, latest.begin() + period)) return true;
  }
  return false;
}

bool most_inputs_vary(const SizedProgram& sized) {
  int64_t lead = 0;
  for (const padding::Step& step : sized.steps) {
    if (step.instruction.op != Op::parameter || step.shape.empty()) continue;
    lead += std::ranges::any_of(step.shape, &padding::Size::varies) ? 1 : -1;
  }
  return lead > 0;
}

// A hash of the sizes of the large inputs of which a small program reads or updates only a few rows, or 0 for none.
uint64_t hash_of_tables(const SizedProgram& sized, const Limits& limits) {
  uint64_t hash = 0;
  for (const padding::Step& step : sized.steps) {
    const Op op = step.instruction.op;
    if (op != Op::gather && op != Op::scatter) continue;
    const Instruction& table = sized.steps[step.inputs[0]].instruction;
    const Type& rows = (op == Op::gather ? step : sized.steps[step.inputs[2]]).instruction.type;
    const bool is_table = table.op == Op::parameter && table.type.rank() == 2 &&
                          table.type.shape[0] > table.type.shape[1] && table.type.bytes() >= limits.least_table_bytes &&
                          table.type.numel() >= limits.least_table_ratio * rows.numel();
    if (is_table) hash = mix(hash, table.type.numel());
  }
  return is_costly(sized, limits) ? 0 : hash;
}

std::shared_ptr<const Program> with_aliases_that_fit(const padding::PaddedProgram& padded, std::vector<Alias> aliases) {
  std::erase_if(aliases,
                [&](const Alias& one) { return padded.input_types[one.input] != padded.output_types[one.output]; });
  auto program = std::make_shared<Program>(*padded.program);
  program->set_aliases(std::move(aliases));
  return program;
}

}  // namespace

std::optional<Padding> BucketPolicy::pad_as_before(const std::shared_ptr<const Program>& program,
                                                   const Limits& limits) {
  const std::set<uint64_t>* hashes = padded_forms_.find(program->wiring_hash());
  if (hashes == nullptr) return std::nullopt;
  for (const uint64_t hash : *hashes) {
    Form* form = forms_.find(hash);
    if (form == nullptr) continue;
    std::optional<std::vector<int64_t>> sizes;
    const auto matches = [&](const Earlier& one) { return (sizes = one.pattern.match(*program)).has_value(); };
    const auto first = std::ranges::find_if(form->paddings, matches);
    if (first == form->paddings.end()) continue;
    form->history.observe(*sizes);
    if (wants_exact(*program, *form, limits)) return Padding{};
    const std::vector<int64_t> buckets = form->buckets.choose(form->history.symbols(), limits.least_capacity);
    for (auto one = first; one != form->paddings.end(); ++one) {
      if (one->buckets == buckets && (one == first || matches(*one)) &&
          std::ranges::equal(*sizes, one->padded->capacities, std::less_equal{})) {
        return Padding{one->padded, std::move(*sizes)};
      }
    }
    SizedProgram sized(*program);
    form->history.annotate(sized);
    return run_pass(program, sized, *form, limits);
  }
  return std::nullopt;
}

Padding BucketPolicy::pad(const std::shared_ptr<const Program>& program, const Limits& limits) {
  SizedProgram sized(*program);
  Form& form = form_of(sized, limits);
  if (form.history.observe(sized)) form.paddings.clear();
  const int changes = form.history.changes();
  if (changes == 0) {
    exact_programs_.push_back(program);
    if (exact_programs_.size() > limits.remembered_prologues) exact_programs_.pop_front();
    return {};
  }
  form.most_inputs_vary = most_inputs_vary(sized);
  // Two small programs of one form are often a coincidence.
  if (wants_exact(*program, form, limits) || (changes == 1 && !is_costly(sized, limits))) return {};
  Padding padding = run_pass(program, sized, form, limits);
  if (!padding.padded) return padding;
  std::set<uint64_t>* hashes = padded_forms_.find(program->wiring_hash());
  if (hashes == nullptr) hashes = &padded_forms_.put(program->wiring_hash(), {}, limits.remembered_forms);
  hashes->insert(key_of(sized, limits));
  if (changes == 1) padding.anticipated = anticipate_prologues(sized.symbols, limits);
  return padding;
}

// The sparse updates of two tables differ only in sizes too, but padding a table would copy it at every step.
uint64_t BucketPolicy::key_of(const SizedProgram& sized, const Limits& limits) {
  const uint64_t tables = hash_of_tables(sized, limits);
  if (tables != 0 && tables_.size() < limits.most_tables) tables_.insert(tables);
  return tables_.contains(tables) ? mix(sized.sizeless_hash, tables) : sized.sizeless_hash;
}

BucketPolicy::Form& BucketPolicy::form_of(const SizedProgram& sized, const Limits& limits) {
  const uint64_t key = key_of(sized, limits);
  Form* form = forms_.find(key);
  return form != nullptr ? *form : forms_.put(key, {}, limits.remembered_forms);
}

bool BucketPolicy::wants_exact(const Program& program, Form& form, const Limits& limits) {
  if (form.history.repeats() >= limits.repeats_for_exact << form.exact_count) {
    ++form.exact_count;
    return true;
  }
  // Layers of different widths that each run as a program, as under checkpointing or FSDP, at first look like one
  // program whose sizes change. But their weights differ too, and they come round in a fixed order.
  form.latest.push_front(program.hash());
  if (form.latest.size() > 2 * limits.most_unlike_layers + 1) form.latest.pop_back();
  const bool is_unlike_layer =
      form.unlike_layers < limits.most_unlike_layers && form.most_inputs_vary && begins_third_round(form.latest);
  form.unlike_layers += is_unlike_layer ? 1 : 0;
  return is_unlike_layer;
}

Padding BucketPolicy::run_pass(const std::shared_ptr<const Program>& program, const SizedProgram& sized, Form& form,
                               const Limits& limits) {
  std::vector<int64_t> buckets = form.buckets.choose(sized.symbols, limits.least_capacity);
  const auto [padded, obstacle] = padding::pad_program(sized, buckets);
  if (!padded) return {.obstacle = is_costly(sized, limits) ? obstacle : std::nullopt};
  form.paddings.push_front({{program, sized}, std::move(buckets), padded});
  if (form.paddings.size() > limits.remembered_paddings_per_form) form.paddings.pop_back();
  Padding padding{padded};
  for (const padding::Symbol& symbol : sized.symbols) padding.sizes.push_back(symbol.size.value);
  return padding;
}

// A loop whose sizes grow from n shows that the programs just before it, which read a sequence of n, will next get
// another length. They are compiled for the whole bucket now, so that a second prompt waits for nothing.
std::vector<std::shared_ptr<const Program>> BucketPolicy::anticipate_prologues(const padding::Symbols& loop,
                                                                               const Limits& limits) {
  std::vector<std::shared_ptr<const Program>> anticipated;
  for (const auto& program : std::exchange(exact_programs_, {})) {
    SizedProgram sized(*program);
    const auto symbol = std::ranges::find_if(loop, [&](const padding::Symbol& one) {
      return one.is_length && one.size.first > 2 && one.size.value == one.size.first + 1 &&
             padding::takes_sequence_of(sized, one.size.first);
    });
    if (symbol == loop.end()) continue;
    Form& form = form_of(sized, limits);
    if (form.history.changes() > 0) continue;
    form.history.assume(padding::sizes_for_shorter(sized, symbol->size.first));
    form.history.observe(sized);
    const auto padded = padding::pad_program(sized, form.buckets.choose(sized.symbols, limits.least_capacity)).padded;
    if (padded) anticipated.push_back(with_aliases_that_fit(*padded, program->aliases()));
  }
  return anticipated;
}

}  // namespace systolic::cuts
