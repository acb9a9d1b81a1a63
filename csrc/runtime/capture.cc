#include "runtime/capture.h"

#include "runtime/device.h"
#include "runtime/thread_id.h"

namespace systolic::runtime {
namespace {

// By thread. Python may drop an unfinished capture on another thread than the one that began it.
std::map<uint64_t, Capture*>& running_captures() {
  static auto* all = new std::map<uint64_t, Capture*>;
  return *all;
}

}  // namespace

std::atomic<int> Capture::count_ = 0;

Capture::Capture(Device& device) : device_(device) {
  check(current() == nullptr, "this thread is capturing already; end that capture before beginning another");
  running_captures()[this_thread_id()] = this;
  ++count_;
}

Capture::~Capture() {
  std::erase_if(running_captures(), [&](const auto& one) { return one.second == this; });
  --count_;
  for (const auto& [id, storage] : made_) storage->forget_trace();
}

Capture* Capture::of_this_thread() {
  const Lock lock;
  const auto found = running_captures().find(this_thread_id());
  return found != running_captures().end() ? found->second : nullptr;
}

Value* Capture::stand_in_for(const DeviceStorage& storage, const Value& real, const Type* type) {
  if (made_.contains(storage.id())) return nullptr;
  check(&storage.device() == &device_, "the work that is being captured is for tpu:", device_.index(),
        ", but it uses a tensor on tpu:", storage.device().index(), "; capture each device's work apart");
  Borrowed*& found = borrowed_by_id_[storage.id()];
  if (found == nullptr) found = &borrowed_.emplace_back(const_cast<DeviceStorage*>(&storage));
  auto& [owner, last_contents, parameter, contents] = *found;
  // An unwritten storage has no type yet, and torch.load leaves bytes. Both take the type of their first use.
  const bool is_untouched = !contents.defined() || (parameter.defined() && contents.node() == parameter.node() &&
                                                    parameter.node()->references == 2);
  const bool takes_type = type != nullptr && (!real.defined() || real.dtype() == DType::u8);
  if (is_untouched && (takes_type || (!contents.defined() && real.defined()))) {
    contents = parameter = make_node(Op::parameter, takes_type ? *type : real.type());
    parameter.node()->mesh = real.defined() ? real.node()->mesh : 0;
  }
  return &contents;
}

void Capture::note_made(DeviceStorage& storage) {
  // One on another device is refused when it is used.
  if (&storage.device() == &device_) made_.emplace(storage.id(), &storage);
}

void Capture::note_freed(const DeviceStorage& storage, const Value& real) {
  if (count_ == 0) return;
  for (const auto& [thread, capture] : running_captures()) {
    capture->made_.erase(storage.id());
    const auto found = capture->borrowed_by_id_.find(storage.id());
    if (found == capture->borrowed_by_id_.end()) continue;
    found->second->storage = nullptr;
    found->second->last_contents = real;
  }
}

}  // namespace systolic::runtime
