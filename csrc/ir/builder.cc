#include "ir/builder.h"

#include "ir/value.h"

namespace systolic {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMostSpare = 0;
#else
constexpr size_t kMostSpare = 1 << 17;
#endif

// It has no destructor, since tensors are freed until the very end of a thread.
constinit thread_local Builder builder;

}  // namespace

struct Builder::Spare {
  Spare* next;
};

// Gives the thread's spare nodes back when it ends.
struct Builder::Closer {
  Closer() { builder.keeps_spares_ = true; }
  Closer(const Closer&) = delete;
  Closer& operator=(const Closer&) = delete;
  ~Closer() {
    builder.keeps_spares_ = false;
    while (builder.spare_ != nullptr) operator delete(std::exchange(builder.spare_, builder.spare_->next));
  }
};

Builder& Builder::current() { return builder; }

Node* Builder::allocate() {
  if (spare_ == nullptr) {
    thread_local const Closer closer;
    return new Node;
  }
  --spare_count_;
  return new (std::exchange(spare_, spare_->next)) Node;
}

void Builder::free(Node* node) {
  if (!keeps_spares_ || spare_count_ >= kMostSpare) return delete node;
  node->~Node();
  spare_ = new (node) Spare{spare_};
  ++spare_count_;
}

}  // namespace systolic
