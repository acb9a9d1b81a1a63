#include "passes/padding/size_pattern.h"

#include <algorithm>

#include "passes/padding/rules.h"

namespace systolic::padding {
namespace {

// The attributes that a windowed reduction would have if its scan along `axis` were one longer. Empty if it is no scan.
Dims with_longer_scan(const Instruction& instruction, int64_t axis, int64_t size) {
  const bool has_combiner = instruction.op == Op::reduce_window;
  auto all = has_combiner ? instruction.as<attributes::ReduceWindow>()
                          : attributes::ReduceWindow{.window = instruction.as<Window>()};
  if (size < 2 || !is_scan(all.window, axis, size)) return {};
  resize_scan(all.window, axis, size + 1);
  return has_combiner ? pack(all) : pack(all.window);
}

}  // namespace

SizePattern::SizePattern(const std::shared_ptr<const Program>& program, const SizedProgram& sized)
    : symbol_count_(sized.symbols.size()) {
  size_t next_step = 0;
  main_ = find_holes(program, sized, next_step, program->input_count());
  const auto product_of = [](Sizes sizes) {
    Product product{1, {}};
    for (const Size& size : sizes)
      size.varies() ? void(product.second.insert(size.symbol)) : void(product.first *= size.value);
    return product;
  };
  for (const Step& step : sized.steps) {
    const Op op = step.instruction.op;
    if (op == Op::reshape) {
      for (const Group& group : groups_of(sized.steps[step.inputs[0]].shape, step.shape)) {
        std::pair sides(product_of(group.from), product_of(group.to));
        if (sides.first != sides.second) equal_products_.insert(std::move(sides));
      }
    } else if (op == Op::slice || op == Op::pad) {
      // The pass takes strides and gaps as they are.
      const Sizes strides = three_lists(step)[2];
      for (const Size& size : strides) {
        if (size.varies()) equal_products_.insert({{1, {size.symbol}}, {size.value, {}}});
      }
    }
  }
}

SizePattern::Function SizePattern::find_holes(const std::shared_ptr<const Program>& program, const SizedProgram& sized,
                                              size_t& next_step, size_t declared) {
  Function pattern{program};
  const auto add = [&](const int64_t& word, uint32_t symbol, int64_t offset = 0) {
    pattern.holes.push_back({static_cast<uint32_t>(&word - program->words().data()), symbol, offset});
  };
  const auto add_implied = [&](std::span<const int64_t> words) {
    for (const int64_t& word : words) add(word, 0);
  };
  const auto add_varying = [&](std::span<const int64_t> words, Sizes sizes) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i].varies()) add(words[i], sizes[i].symbol);
    }
  };
  const std::vector<Instruction> instructions = program->instructions();
  size_t parameters = 0;
  for (const Instruction& instruction : instructions) {
    const Op op = instruction.op;
    const std::span<const int64_t> own = without_result_types(op, instruction.attributes);
    add_implied(instruction.attributes.first(instruction.attributes.size() - own.size()));
    for (const auto& function : instruction.functions) {
      const size_t arity = has_regions(op) ? arity_of(instruction) : 0;
      const bool has_steps = op == Op::call || has_regions(op);
      pattern.functions.push_back(has_steps ? find_holes(function, sized, next_step, arity) : Function{function});
    }
    // Inlining has left these without a step.
    if (op == Op::call || (op == Op::parameter && parameters++ >= declared) ||
        (op == Op::result && instructions[instruction.inputs[0]].op == Op::call)) {
      add_implied(instruction.sizes);
      continue;
    }
    const Step& step = sized.steps[next_step++];
    add_varying(instruction.sizes, step.shape);
    add_varying(own, step.attributes);
    if (op == Op::gather) add_implied(own.last(instruction.as<attributes::Gather>().slice_sizes.size()));
    if (op != Op::reduce_window && op != Op::reduce_window_many) continue;
    const Sizes input = sized.steps[step.inputs[0]].shape;
    for (int64_t axis = 0; axis < std::ssize(input); ++axis) {
      const Dims longer = input[axis].varies() ? with_longer_scan(instruction, axis, input[axis].value) : Dims{};
      for (size_t i = 0; i < longer.size(); ++i) {
        if (longer[i] != own[i]) add(own[i], input[axis].symbol, own[i] - input[axis].value);
      }
    }
  }
  std::ranges::sort(pattern.holes, {}, &Hole::position);
  return pattern;
}

bool SizePattern::match(const Function& pattern, const Program& program, Found& found) {
  const std::span<const int64_t> model = pattern.model->words();
  const std::span<const int64_t> words = program.words();
  if (words.size() != model.size() || program.outputs() != pattern.model->outputs()) return false;
  size_t position = 0;
  for (const Hole& hole : pattern.holes) {
    for (; position < hole.position; ++position) {
      if (words[position] != model[position]) return false;
    }
    const int64_t value = words[position++] - hole.offset;
    if (hole.symbol != 0 && std::exchange(found[hole.symbol], value).value_or(value) != value) return false;
  }
  if (!std::ranges::equal(words.subspan(position), model.subspan(position))) return false;
  return std::ranges::equal(pattern.functions, program.functions(), [&](const Function& inner, const auto& function) {
    const bool is_fixed = inner.holes.empty() && inner.functions.empty();
    return is_fixed ? inner.model == function || *inner.model == *function : match(inner, *function, found);
  });
}

std::optional<std::vector<int64_t>> SizePattern::match(const Program& program) const {
  Found found(symbol_count_);
  if (!match(main_, program, found)) return std::nullopt;
  std::vector<int64_t> values;
  for (const std::optional<int64_t>& one : found) values.push_back(one.value_or(0));
  const auto value_of = [&](const Product& product) {
    auto value = static_cast<uint64_t>(product.first);
    for (const uint32_t symbol : product.second) value *= static_cast<uint64_t>(values[symbol]);
    return value;
  };
  for (const auto& [a, b] : equal_products_) {
    if (value_of(a) != value_of(b)) return std::nullopt;
  }
  return values;
}

}  // namespace systolic::padding
