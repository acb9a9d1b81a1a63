#include "stablehlo/printer.h"

#include <set>

#include "ir/attributes.h"
#include "ir/collective.h"
#include "ir/origin.h"
#include "ir/per_tile.h"
#include "stablehlo/interface.h"
#include "stablehlo/spelling.h"
#include "stablehlo/syntax.h"

namespace systolic {
namespace {

// An SSA value.
struct Named {
  int64_t number;
  Type type;
};
using Names = std::vector<Named>;

std::string names_of(std::span<const Named> values) {
  return syntax::joined(values, [](const Named& value) { return text("%", value.number); });
}

std::string types_of(std::span<const Named> values) {
  return syntax::joined(values, [](const Named& value) { return syntax::tensor(value.type); });
}

std::string declared(const Named& value) { return text("%", value.number, ": ", syntax::tensor(value.type)); }

std::string module_attributes(const Program& program) {
  if (program.placement())
    return text(" attributes {mhlo.num_partitions = ", program.placement()->mesh->size(), " : i32}");
  const Dims devices = replica_devices(program);
  if (devices.empty()) return "";
  return text(" attributes {mhlo.num_replicas = ", devices.size(), " : i32, ", kDevicesAttribute, " = ",
              syntax::list(devices), "}");
}

std::string axis_name(int64_t axis) { return text("\"a", axis, "\""); }

std::string declaration_of(const Mesh& mesh) {
  const auto axis = [&](int64_t i) { return text(axis_name(i), "=", mesh.axes[i]); };
  return text("  sdy.mesh @mesh = <[", syntax::joined(range(std::ssize(mesh.axes)), axis), "]>\n");
}

std::string spelled(const Sharding& sharding, int64_t rank) {
  std::vector<std::string> axes(rank);
  for (const auto& [dimension, axis] : sharding.splits)
    axes[dimension] += text(axes[dimension].empty() ? "" : ", ", axis_name(axis));
  return text("<@mesh, [", syntax::joined(axes, [](const auto& one) { return text("{", one, "}"); }), "]>");
}

std::string spelled(const std::vector<Sharding>& shardings, const std::vector<Type>& types) {
  const auto one = [&](int64_t i) { return spelled(shardings[i], types[i].rank()); };
  return text("#sdy.sharding_per_value<[", syntax::joined(range(std::ssize(types)), one), "]>");
}

class Printer {
 public:
  explicit Printer(bool locations, std::vector<PrintedOp>* listing = nullptr)
      : locations_(locations), listing_(listing) {}

  std::string module(const Program& program) {
    const std::optional<Placement>& placement = program.placement();
    mesh_ = placement ? placement->mesh.get() : nullptr;
    const Names arguments = fresh(program.input_types());
    const Names results = body(program, arguments);
    std::vector<std::vector<std::string>> notes(arguments.size());
    for (size_t i = 0; placement && i < arguments.size(); ++i)
      notes[i].push_back("sdy.sharding = #sdy.sharding" + spelled(placement->inputs[i], arguments[i].type.rank()));
    std::vector<std::string> result_types;
    for (const Named& result : results) result_types.push_back(syntax::tensor(result.type));
    for (const Alias& alias : program.aliases()) {
      // What takes over an input's memory keeps its sharding. XLA chooses the others'.
      if (placement) result_types[alias.output] += text(" {", notes[alias.input][0], "}");
      notes[alias.input].push_back(text("tf.aliasing_output = ", alias.output, " : i32"));
    }
    const auto parameter = [&](int64_t i) {
      return declared(arguments[i]) +
             (notes[i].empty() ? "" : text(" {", syntax::joined(notes[i], std::identity{}), "}"));
    };
    emit("func.return", results, {});
    return text("module @systolic", module_attributes(program), " {\n", placement ? declaration_of(*mesh_) : "",
                "  func.func public @main(", syntax::joined(range(std::ssize(arguments)), parameter), ") -> (",
                syntax::joined(result_types, std::identity{}), ") {\n", out_, "  }\n", linked_, "}\n");
  }

 private:
  Names fresh(const std::vector<Type>& types) {
    Names names;
    for (const Type& type : types) names.push_back({name_count_++, type});
    return names;
  }

  // Writes the program's ops where the text now stands, so that a called function is inlined.
  Names body(const Program& program, const Names& arguments) {
    std::vector<Names> values;
    values.reserve(program.size());
    size_t next_argument = 0;
    const OriginRef outer_origin = origin_;
    for (const Instruction& instruction : program.instructions()) {
      origin_ = instruction.origin ? instruction.origin : outer_origin;
      if (instruction.op == Op::parameter) {
        values.push_back({arguments[next_argument++]});
      } else if (instruction.op == Op::result) {
        values.push_back({values[instruction.inputs[0]][instruction.as<attributes::Result>().index]});
      } else {
        Names inputs;
        for (const int64_t position : instruction.inputs) inputs.push_back(values[position][0]);
        values.push_back(primitive(instruction, std::move(inputs)));
      }
    }
    origin_ = outer_origin;
    Names results;
    for (const int64_t position : program.outputs()) results.push_back(values[position][0]);
    return results;
  }

  Names primitive(const Instruction& instruction, Names inputs) {
    const std::vector<Type> types = instruction.result_types();
    if (instruction.op == Op::call) return body(*instruction.functions[0], inputs);
    if (instruction.op == Op::constraint) {
      const auto [mesh, sharding] = instruction.as<attributes::Constraint>();
      if (mesh_ == nullptr || mesh_->number != mesh) return inputs;
      return emit("sdy.sharding_constraint", inputs, types,
                  "sharding = #sdy.sharding" + spelled(sharding, types[0].rank()));
    }
    if (is_per_tile(instruction)) return manual_computation(instruction, inputs);
    if (is_elementwise(instruction.op)) {
      for (Named& input : inputs) input = broadcast(input, instruction.type.shape);
    }
    std::vector<const Type*> input_types;
    for (const Named& input : inputs) input_types.push_back(&input.type);
    const Spelling spelling = spell(instruction, input_types);

    if (instruction.op == Op::custom_call) {
      const auto [target, definitions] = instruction.as<attributes::CustomCall>();
      if (target.starts_with('@') && linked_names_.insert(target).second) linked_ += definitions;
    }
    std::vector<std::string> regions;
    if (instruction.op == Op::select_and_scatter) regions.push_back(first_largest_region(instruction.type.dtype));
    if (spelling.combiner) regions.push_back(combiner_region(*spelling.combiner, types[0].dtype));
    if (instruction.op == Op::while_loop || instruction.op == Op::branch) {
      regions = control_regions(instruction, inputs);
    } else if (!instruction.functions.empty()) {
      const Program& function = *instruction.functions[0];
      regions.push_back(region(function.input_types(), [&](const Names& all) { return body(function, all); }));
    }
    return emit(spelling.name, inputs, types, spelling.attributes, regions);
  }

  Names manual_computation(const Instruction& instruction, const Names& inputs) {
    const auto [operands, results] = instruction.as<attributes::PerTile>();
    const Program& function = *instruction.functions[0];
    const std::vector<Type> tiles = function.input_types();
    const std::vector<Type> types = instruction.result_types();
    const std::string axes = syntax::joined(range(std::ssize(mesh_->axes)), axis_name);
    const std::string attributes =
        text("in_shardings = ", spelled(operands, tiles), ", manual_axes = #sdy<manual_axes{", axes,
             "}>, out_shardings = ", spelled(results, types));
    return emit("sdy.manual_computation", inputs, types, attributes,
                {region(tiles, [&](const Names& all) { return body(function, all); }, "sdy.return")});
  }

  // Regions see the values around them, so captures are not passed: this cuts `inputs` down to the op's own operands.
  std::vector<std::string> control_regions(const Instruction& instruction, Names& inputs) {
    const bool loops = instruction.op == Op::while_loop;
    const int64_t operand_count = instruction.as<attributes::Control>().operand_count;
    const Names passed(inputs.begin() + (loops ? 0 : 1), inputs.begin() + operand_count);
    std::vector<Type> state;
    for (const Named& value : loops ? passed : Names{}) state.push_back(value.type);

    std::vector<std::string> regions;
    auto capture = inputs.begin() + operand_count;
    for (const auto& function : instruction.functions) {
      regions.push_back(region(state, [&](const Names& now) {
        Names arguments = loops ? now : passed;
        while (arguments.size() < function->input_count()) arguments.push_back(*capture++);
        return body(*function, arguments);
      }));
    }
    inputs.resize(loops ? operand_count : 1);
    return regions;
  }

  std::string combiner_region(std::string_view op, DType dtype) {
    const Type scalar{dtype, {}};
    return region({scalar, scalar},
                  [&](const Names& pair) { return op.empty() ? Names{pair[1]} : emit(op, pair, {scalar}); });
  }

  std::string first_largest_region(DType dtype) {
    return region({{dtype, {}}, {dtype, {}}}, [&](const Names& pair) {
      return emit("stablehlo.compare", pair, {{DType::pred, {}}},
                  "comparison_direction = #stablehlo<comparison_direction GE>");
    });
  }

  std::string region(const std::vector<Type>& argument_types, const std::function<Names(const Names&)>& contents,
                     std::string_view terminator = "stablehlo.return") {
    const Names arguments = fresh(argument_types);
    std::string outer = std::exchange(out_, "{\n");
    if (!arguments.empty()) out_ += text(indent_, "^bb0(", syntax::joined(arguments, declared), "):\n");
    indent_ += "  ";
    emit(terminator, contents(arguments), {});
    indent_.resize(indent_.size() - 2);
    return std::exchange(out_, std::move(outer)) + indent_ + "}";
  }

  Named broadcast(const Named& value, const Dims& shape) {
    if (value.type.shape == shape) return value;
    const Dims axes = range(std::ssize(shape) - value.type.rank(), std::ssize(shape));
    return emit("stablehlo.broadcast_in_dim", {value}, {{value.type.dtype, shape}},
                "broadcast_dimensions = " + syntax::array(axes))[0];
  }

  Names emit(std::string_view op, const Names& inputs, const std::vector<Type>& types, std::string_view attributes = "",
             const std::vector<std::string>& regions = {}) {
    Names results = fresh(types);
    out_ += text(indent_, names_of(results), results.empty() ? "\"" : " = \"", op, "\"(", names_of(inputs), ")");
    if (!regions.empty()) out_ += text(" (", syntax::joined(regions, std::identity{}), ")");
    if (!attributes.empty()) out_ += text(" {", attributes, "}");
    out_ += text(" : (", types_of(inputs), ") -> (", types_of(results), ")", location(), "\n");
    if (listing_ != nullptr) {
      PrintedOp& listed =
          listing_->emplace_back(std::string(op.substr(op.find('.') + 1)), std::string(attributes), origin_, types);
      for (const Named& input : inputs) {
        listed.operands.push_back(input.number);
        listed.operand_types.push_back(input.type);
      }
    }
    return results;
  }

  std::string location() const {
    if (!locations_ || !origin_) return "";
    const Origin& origin = *origin_;
    const std::string line = origin.file.empty() ? "" : text("(", syntax::quoted(origin.file), ":", origin.line, ":0)");
    return text(" loc(", syntax::quoted(full_name(origin)), line, ")");
  }

  bool locations_;
  std::vector<PrintedOp>* listing_;
  const Mesh* mesh_ = nullptr;
  std::string out_;
  std::string linked_;
  std::set<std::string> linked_names_;
  std::string indent_ = "    ";
  int64_t name_count_ = 0;
  OriginRef origin_;
};

}  // namespace

std::string to_stablehlo(const Program& program, bool locations) { return Printer(locations).module(program); }

std::vector<PrintedOp> printed_ops(const Program& program) {
  std::vector<PrintedOp> listing;
  Printer(/*locations=*/false, &listing).module(program);
  return listing;
}

}  // namespace systolic
