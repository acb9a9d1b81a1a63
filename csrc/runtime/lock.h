#pragma once

#include "ir/builder.h"

namespace systolic::runtime {

// The graph lock. It guards the Values that tensors hold, their storages, and all pending work. It covers recording
// and launching, and never a compile, a transfer, a wait or Python.
//
// It is recursive, because freeing a tensor takes it. That may happen with Python's GIL held, so nothing may wait for
// the GIL while holding it.
class Lock {
 public:
  Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();

  static bool is_held_by_this_thread();

  // Runs `body`, which must touch nothing that the lock guards, without the lock. A function that may do so takes the
  // Lock as an argument. Returns whether all is as it was, since nobody took the lock meanwhile.
  template <class Body>
  bool while_released(const Body& body) const {
    bool is_undisturbed = false;
    {
      const Release release(is_undisturbed);
      body();
    }
    return is_undisturbed;
  }

 private:
  class Release {
   public:
    explicit Release(bool& is_undisturbed);
    Release(const Release&) = delete;
    Release& operator=(const Release&) = delete;
    ~Release();

   private:
    bool& is_undisturbed_;
    int depth_;
    size_t turn_;
    // Those of the op that is being recorded, which a pass or a signal handler must not see.
    const OriginRef* origin_;
    SharedInputs* shared_inputs_;
  };
};

}  // namespace systolic::runtime
