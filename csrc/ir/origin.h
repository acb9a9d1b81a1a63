// Where in the user's program a node was recorded. It reaches the compiler as the op's location, and so shows in
// dumps and profiles, but two programs that differ only in their origins are the same program.
#pragma once

#include <memory>
#include <string>

#include "ir/builder.h"

namespace systolic {

struct Origin {
  // The user's names for the code around the op, joined by slashes. Its ops share it. Null for none.
  std::shared_ptr<const std::string> scope;
  std::string name;
  std::string file;
  int line = 0;
};

// The op's name behind its scope.
inline std::string full_name(const Origin& origin) { return (origin.scope ? *origin.scope + "/" : "") + origin.name; }

// Gives the nodes that this thread makes an origin, until it ends.
class OriginScope {
 public:
  OriginScope() = default;
  OriginScope(const OriginScope&) = delete;
  OriginScope& operator=(const OriginScope&) = delete;
  ~OriginScope() { builder_.origin = outer_; }

  // Null stands for the enclosing scope's, so a copy of an instruction that has none takes its caller's.
  void enter(OriginRef origin) {
    origin_ = std::move(origin);
    builder_.origin = origin_ ? &origin_ : outer_;
  }
  void clear() { builder_.origin = nullptr; }

 private:
  Builder& builder_ = Builder::current();
  const OriginRef* outer_ = builder_.origin;
  OriginRef origin_;
};

}  // namespace systolic
