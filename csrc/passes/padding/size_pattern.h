#pragma once

#include <optional>
#include <set>

#include "passes/padding/sized_program.h"

namespace systolic::padding {

// The programs that the pass would pad just as it did one: those whose words differ from that one's only where a symbol
// stands. Matching takes one look at a program's words, so a padded launch need not run the pass.
class SizePattern {
 public:
  // `sized` is made of `program`, and has its symbols.
  SizePattern(const std::shared_ptr<const Program>& program, const SizedProgram& sized);

  // The value of each symbol in `program`, if that is one of them.
  std::optional<std::vector<int64_t>> match(const Program& program) const;

 private:
  // A word that is its symbol's value plus `offset`. With symbol 0, one that the others imply.
  struct Hole {
    uint32_t position;
    uint32_t symbol;
    int64_t offset;
  };
  struct Function {
    std::shared_ptr<const Program> model;
    // By position.
    std::vector<Hole> holes;
    // One for each of its functions. Those of sorts and reductions have no holes.
    std::vector<Function> functions;
  };
  // A constant, and the symbols that it is multiplied by.
  using Product = std::pair<int64_t, std::multiset<uint32_t>>;
  using Found = std::vector<std::optional<int64_t>>;

  // Only the first `declared` parameters have steps.
  static Function find_holes(const std::shared_ptr<const Program>& program, const SizedProgram& sized,
                             size_t& next_step, size_t declared);
  static bool match(const Function& pattern, const Program& program, Found& found);

  Function main_;
  size_t symbol_count_;
  // The pass has taken these to be equal, since a reshape turns the one into the other.
  std::set<std::pair<Product, Product>> equal_products_;
};

}  // namespace systolic::padding
