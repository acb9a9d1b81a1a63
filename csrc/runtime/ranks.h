// What it takes to launch a program together with other ranks.
//
// It may be launched only inside a Rendezvous, which is a stretch in which the caller knows that the others launch it
// too.
#pragma once

#include <chrono>
#include <functional>

#include "ir/program.h"
#include "pjrt/client.h"

namespace systolic::runtime {

struct Rendezvous {
  // As errors name it: "all_reduce in process group 0".
  std::string purpose;
  std::chrono::duration<double> timeout;
  // Raises unless all ranks are about to launch a program with this fingerprint. It is called without the Lock. Empty
  // where the ranks have agreed beforehand.
  std::function<void(uint64_t fingerprint, const std::string& summary)> agree;
};

// Makes it this thread's, and returns the one before. Null for none.
const Rendezvous* exchange_rendezvous(const Rendezvous* next);

bool is_in_rendezvous();
// For a program with collectives. Raises outside a Rendezvous.
bool needs_agreement();
// Call it without the Lock.
void agree_with_peers(const Program& program, uint64_t fingerprint);
// Gives the program's launch the Rendezvous's timeout.
void set_peers_deadline(const Program& program, std::shared_ptr<pjrt::Event> done);

}  // namespace systolic::runtime
