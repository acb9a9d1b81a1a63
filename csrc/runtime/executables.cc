#include "runtime/executables.h"

#include <malloc.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <set>

#include "ir/elementwise.h"
#include "ir/origin.h"
#include "ir/printer.h"
#include "pjrt/large_blocks.h"
#include "runtime/backend.h"
#include "runtime/cache/slot.h"
#include "runtime/dry_run.h"
#include "runtime/events.h"
#include "runtime/gate.h"
#include "runtime/long_wait.h"
#include "runtime/lru.h"
#include "runtime/mappings.h"
#include "runtime/settings.h"
#include "runtime/stats.h"
#include "tuning/tuning.h"

namespace systolic::runtime {
namespace {

// Where JAX starts to tuple them on a TPU.
constexpr size_t kMostSeparateArguments = 2000;
constexpr int64_t kLongestOrdinaryChain = 400;
constexpr size_t kLargeProgramBytes = 100'000;

// Equal sets of options share an address, which is all that a lookup compares.
const pjrt::Options* interned(const pjrt::Options& options) {
  static auto* all = new std::set<pjrt::Options>;
  return &*all->insert(options).first;
}

// Null for none.
const pjrt::Options* custom_options = nullptr;

struct Key {
  std::shared_ptr<const Program> program;
  const pjrt::Options* options = custom_options;
  bool operator==(const Key& other) const {
    return options == other.options && (program == other.program || *program == *other.program);
  }
};

struct KeyHash {
  size_t operator()(const Key& key) const { return key.program->hash(); }
};

auto& in_memory() {
  static auto* all = new Lru<Key, std::shared_ptr<pjrt::Executable>, KeyHash>;
  return *all;
}

// The CPU plugin maps three ranges of memory for each kernel, and aborts if Linux refuses one, which by default it does
// after some dozens of large programs. So executables are dropped before that can happen.
void keep_mappings_for(const Program& program) {
  // For the rest of the process, and for ops that XLA expands into many kernels.
  constexpr int64_t kReserve = 8192;
  const auto ops = static_cast<int64_t>(program.size());
  // Counting costs more than loading a small program, so it waits until a generous estimate has used up what was spare.
  const int64_t most_used = 3 * ops + 1000;
  static int64_t surely_spare = 0;
  if (surely_spare - most_used < kReserve) {
    // Models take well under one mapping for each op.
    while ((surely_spare = spare_mappings()) < kReserve + ops && in_memory().size() > 0) {
      in_memory().shrink_to(in_memory().size() * 3 / 4);
    }
  }
  surely_spare -= most_used;
}

size_t argument_count(std::string_view stablehlo) {
  const std::string_view rest = stablehlo.substr(std::min(stablehlo.find("@main("), stablehlo.size()));
  return std::ranges::count(rest.substr(0, rest.find('\n')), '%');
}

void dump(const std::string& stablehlo) {
  static int count = 0;
  const std::filesystem::path directory = settings().dump_directory;
  if (directory.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(directory, ignored);
  std::string number = std::to_string(count++);
  number.insert(0, 4 - std::min<size_t>(number.size(), 4), '0');
  std::ofstream file(directory / text(getpid(), "-", number, ".mlir"));
  if (file << stablehlo << std::flush) return;
  notify(text("cannot write to TORCH_TPU_DUMP=", directory.string(), ", so programs are not dumped"));
  settings().dump_directory.clear();
}

void collect_scopes(const Program& program, std::set<std::string_view>& scopes) {
  for (const Instruction& instruction : program.instructions()) {
    if (const std::string& scope = origin_of(instruction.origin).scope; !scope.empty()) scopes.insert(scope);
    for (const auto& function : instruction.functions) collect_scopes(*function, scopes);
  }
}

// Lines are left out, so that editing a script compiles nothing. Scopes count, since they are named to be seen in the
// executable's traces.
std::string identity_on_disk(const Program& program, const std::string& stablehlo) {
  if (stablehlo.find(" loc(") == std::string::npos) return stablehlo;
  std::string identity = to_stablehlo(program, /*locations=*/false);
  std::set<std::string_view> scopes;
  collect_scopes(program, scopes);
  for (const std::string_view scope : scopes) identity += text("scope: ", scope.size(), " ", scope, "\n");
  return identity;
}

// The slow part, which needs no Lock and may outlive the wait for it.
struct Build {
  std::string stablehlo;
  std::string identity;
  std::string options;
  std::shared_ptr<pjrt::Executable> executable;
  bool was_compiled = false;
  bool was_shared = false;

  void run() {
    cache::Slot slot(options, identity);
    executable = slot.load(client());
    was_shared = slot.was_shared();
    if (executable) return;
    was_compiled = true;
    pjrt::release_spare_blocks();
    executable = client().compile(stablehlo, options);
    slot.store(*executable);
    // The compiler has freed hundreds of megabytes in its threads' heaps, which no other thread would use again.
    if (stablehlo.size() > kLargeProgramBytes) malloc_trim(0);
  }
};

std::shared_ptr<const Build> build(const Program& program, const std::string& stablehlo) {
  pjrt::CompileOptions options = compile_options(platform(), stablehlo);
  // The CPU plugin's newer code generator is the quicker on models, but takes minutes over one fusion of thousands of
  // ops.
  if (platform() == Platform::cpu && tuning::longest_fusible_chain(program) > kLongestOrdinaryChain) {
    options.overrides.try_emplace("xla_cpu_use_fusion_emitters", false);
  }
  if (platform() == Platform::cpu) keep_mappings_for(program);
  const auto job = std::make_shared<Build>(stablehlo, identity_on_disk(program, stablehlo), options.serialize());
  run_and_wait(text("compiling a program of ", std::ranges::count(stablehlo, '\n') - 5, " ops"), [job] { job->run(); });
  if (job->was_compiled) {
    ++stats().compilations;
  } else {
    ++stats().disk_hits;
  }
  return job;
}

}  // namespace

pjrt::CompileOptions compile_options(Platform platform, std::string_view stablehlo) {
  // Otherwise XLA may skip a rounding to bfloat16 between fused ops, and results would depend on where programs are
  // cut.
  pjrt::CompileOptions options{{{"xla_allow_excess_precision", false}}};
  if (platform == Platform::cpu) {
    // The plugin's own default lets a maximum or minimum lose a NaN.
    options.overrides["xla_cpu_enable_fast_min_max"] = false;
    // On AMD processors it gives some products to XNNPACK, which packs an argument once for each address that it sees
    // (`capture_rhs` in XLA's thunk_emitter.cc). Weights that are updated in place would keep their old values.
    options.overrides["xla_cpu_use_xnnpack"] = false;
    // It would drop barriers before it fuses. Those keep writes in place right (in_place_writes.cc).
    // A small loop would become one kernel, whose code generator knows no barrier.
    options.overrides["xla_disable_hlo_passes"] =
        text("cse_barrier_expander",
             stablehlo.find("stablehlo.while") == stablehlo.npos ? "" : ",small-while-loop-hoisting");
    // The other scheduler needs less scratch memory, and its small programs are quicker.
    options.overrides["xla_cpu_enable_concurrency_optimized_scheduler"] = false;
  }
  if (custom_options != nullptr) {
    for (const auto& [name, value] : *custom_options) {
      const auto [entry, is_new] = options.overrides.try_emplace(name, value);
      const auto* more = std::get_if<std::string>(&value);
      const bool extends = !is_new && more != nullptr && name == "xla_disable_hlo_passes";
      entry->second = extends ? text(std::get<std::string>(entry->second), ",", *more) : value;
    }
  }
  options.tuples_arguments = platform == Platform::tpu && argument_count(stablehlo) > kMostSeparateArguments;
  return options;
}

std::shared_ptr<const Program> tuned_for_device(const Program& program) {
  return tuning::tuned(program, lowers_for_tpu() ? Platform::tpu : platform());
}

std::shared_ptr<pjrt::Executable> find_executable(const std::shared_ptr<const Program>& program) {
  if (dry_run::is_on()) return dry_run::find_stand_in(*program);
  const auto* found = in_memory().find({program});
  return found != nullptr ? *found : nullptr;
}

std::shared_ptr<pjrt::Executable> build_executable(const std::shared_ptr<const Program>& program, bool is_padded) {
  if (dry_run::is_on()) {
    report(NewProgram{program, "dry run", 0, is_padded});
    return dry_run::make_stand_in(*program);
  }
  const Span span("tpu::compile");
  const auto tuned = tuned_for_device(*program);
  const std::string stablehlo = to_stablehlo(*tuned);
  dump(stablehlo);
  pass_gate(stablehlo, compile_options(Platform::tpu, stablehlo));
  const auto began = std::chrono::steady_clock::now();
  std::shared_ptr<const Build> built;
  try {
    built = build(*tuned, stablehlo);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupt) throw;
    fail(error.kind(),
         "XLA could not compile a program (TORCH_TPU_DUMP=DIR saves it, and TORCH_TPU_LAUNCH_BLOCKING=1 "
         "finds the op): ",
         std::string_view(error.what()).substr(0, 2000));
  }
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  if (built->was_compiled) stats().compile_seconds += seconds;
  const std::string_view cached = built->was_shared ? "shared tier" : "disk";
  report(NewProgram{program, built->was_compiled ? "compiler" : cached, seconds, is_padded});
  return in_memory().put({program}, built->executable, settings().cached_executables);
}

void set_custom_options(const pjrt::Options& options) {
  static auto* accepted = new std::set<const pjrt::Options*>{nullptr};
  const pjrt::Options* previous = std::exchange(custom_options, options.empty() ? nullptr : interned(options));
  if (accepted->contains(custom_options)) return;
  // Only a compile shows whether XLA knows the options.
  const Function probe = trace({{DType::f32, {}}}, [](const Values& x) { return Values{-x[0]}; });
  try {
    build(*probe.program, to_stablehlo(*probe.program));
  } catch (const Error& error) {
    custom_options = previous;
    if (error.kind() == ErrorKind::interrupt) throw;
    fail(ErrorKind::value, "the compiler for ", client().platform(), " refuses these options: ", error.what());
  }
  accepted->insert(custom_options);
}

void forget_executables() { in_memory().clear(); }

}  // namespace systolic::runtime
