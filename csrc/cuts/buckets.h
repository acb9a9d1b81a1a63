// When a program is run padded to a bucket of sizes, instead of being compiled for its own.
#pragma once

#include <deque>

#include "base/lru.h"
#include "cuts/limits.h"
#include "passes/padding/capacities.h"
#include "passes/padding/pass.h"
#include "passes/padding/size_history.h"
#include "passes/padding/size_pattern.h"

namespace systolic::cuts {

struct Padding {
  // Null if the program should be compiled as it is.
  std::shared_ptr<const padding::PaddedProgram> padded;
  // The value of each of its symbols.
  std::vector<int64_t> sizes;
  // Or else the position of an instruction that cannot be padded, if cutting around it would pay.
  std::optional<size_t> obstacle;
  // Padded programs that are likely to be wanted soon.
  std::vector<std::shared_ptr<const Program>> anticipated;
};

class BucketPolicy {
 public:
  // For a program that differs only in its sizes from one that was padded, and nothing for any other. It is quick.
  std::optional<Padding> pad_as_before(const std::shared_ptr<const Program>& program, const Limits& limits);
  Padding pad(const std::shared_ptr<const Program>& program, const Limits& limits);

 private:
  struct Earlier {
    padding::SizePattern pattern;
    std::vector<int64_t> buckets;
    std::shared_ptr<const padding::PaddedProgram> padded;
  };
  // What is known of the programs that differ in nothing but sizes.
  struct Form {
    padding::SizeHistory history;
    padding::BucketChooser buckets;
    // Latest first.
    std::deque<Earlier> paddings;
    bool most_inputs_vary = false;
    // Each exact program doubles the repeats that the next needs, so batches sorted by length compile only a few.
    int exact_count = 0;
    // The hashes of the latest programs that had no executable of their own, newest first.
    std::deque<uint64_t> latest;
    size_t unlike_layers = 0;
  };

  uint64_t key_of(const padding::SizedProgram& sized, const Limits& limits);
  Form& form_of(const padding::SizedProgram& sized, const Limits& limits);
  static bool wants_exact(const Program& program, Form& form, const Limits& limits);
  static Padding run_pass(const std::shared_ptr<const Program>& program, const padding::SizedProgram& sized, Form& form,
                          const Limits& limits);
  std::vector<std::shared_ptr<const Program>> anticipate_prologues(const padding::Symbols& loop, const Limits& limits);

  std::set<uint64_t> tables_;
  // By key_of(), which for most programs is the sizeless hash.
  Lru<uint64_t, Form> forms_;
  // The keys of the padded programs of each wiring.
  Lru<uint64_t, std::set<uint64_t>> padded_forms_;
  // The latest programs that were compiled for their own sizes.
  std::deque<std::shared_ptr<const Program>> exact_programs_;
};

}  // namespace systolic::cuts
