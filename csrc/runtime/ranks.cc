#include "runtime/ranks.h"

#include "base/lru.h"
#include "ir/collective.h"
#include "pjrt/deadlines.h"

namespace systolic::runtime {
namespace {

constexpr size_t kRememberedSummaries = 1024;

thread_local const Rendezvous* current = nullptr;

// "2 all_gather, 1 all_reduce among 310 ops with 14 inputs and 9 outputs"
std::string summary_of(const Program& program) {
  thread_local Lru<uint64_t, std::string> summaries;
  if (const std::string* found = summaries.find(program.hash())) return *found;
  std::map<std::string_view, int> counts;
  for (const Collective& one : collectives_in(program)) ++counts[name_of(one.kind)];
  std::string summary;
  for (const auto& [name, count] : counts) summary += text(summary.empty() ? "" : ", ", count, " ", name);
  summary += text(" among ", program.size(), " ops with ", program.input_count(), " inputs and ",
                  program.outputs().size(), " outputs");
  return summaries.put(program.hash(), summary, kRememberedSummaries);
}

}  // namespace

const Rendezvous* exchange_rendezvous(const Rendezvous* next) { return std::exchange(current, next); }

bool is_in_rendezvous() { return current != nullptr; }

bool needs_agreement() {
  check(current != nullptr,
        "this tensor needs a collective that only its spmd_safe block or compiled graph could run, and that has failed "
        "or belongs to another thread; compute the tensor again, or load it from a checkpoint");
  return current->agree != nullptr;
}

void agree_with_peers(const Program& program, uint64_t fingerprint) {
  current->agree(fingerprint, summary_of(program));
}

void set_peers_deadline(const Program& program, std::shared_ptr<pjrt::Event> done) {
  const std::string contents = current->agree ? text(" (", summary_of(program), ")") : "";
  pjrt::set_deadline(std::move(done), current->timeout,
                     text(current->purpose, contents, " did not finish within ", current->timeout.count(),
                          " s: another rank has died, raised, or not called it. The device cannot run anything more, "
                          "so restart the job"));
}

}  // namespace systolic::runtime
