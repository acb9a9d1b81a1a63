#include "torch/device/generator.h"

#include <ATen/EmptyTensor.h>

#include <cstring>
#include <map>
#include <mutex>

#include "ops/random/random_stream.h"
#include "runtime/capture.h"
#include "runtime/device.h"
#include "torch/device/device.h"

namespace systolic::glue {
namespace {

// The saved state is the seed and the offset, as 16 little-endian bytes. Checkpoints hold it, so it must not change.
class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::DeviceIndex index, ops::RandomKey key, bool is_default = false)
      : GeneratorImpl({kTpu, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        key_(key),
        is_default_(is_default) {}

  void set_current_seed(uint64_t seed) override {
    TORCH_CHECK(captured_stream() == nullptr,
                "the tpu device cannot be seeded in work that is being captured, since "
                "each replay draws new numbers; seed it before the call");
    key_ = {seed, 0};
  }
  uint64_t current_seed() const override { return key_.seed; }
  void set_offset(uint64_t offset) override { key_.offset = offset; }
  uint64_t get_offset() const override { return key_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return key_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({int64_t{sizeof key_}}, c10::kByte);
    ops::RandomKey now = key_;
    if (const ops::RandomStream* stream = captured_stream()) now.offset += stream->draws() * ops::kOffsetPerDraw;
    std::memcpy(state.mutable_data_ptr(), &now, sizeof now);
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof key_, "the state of a tpu generator has ", sizeof key_,
                " bytes, but this one has ", state.numel(), "; pass what torch.tpu.get_rng_state() gave");
    ops::RandomKey wanted;
    std::memcpy(&wanted, state.data(), sizeof wanted);
    ops::RandomStream* stream = captured_stream();
    if (stream == nullptr) return void(key_ = wanted);
    // Activation checkpointing goes back to repeat some draws.
    TORCH_CHECK(wanted.seed == key_.seed && wanted.offset >= key_.offset,
                "work that is being captured can only restore a generator's state that it has saved itself");
    stream->move_to((wanted.offset - key_.offset) / ops::kOffsetPerDraw);
  }

 private:
  // Where this generator's draws go while this thread captures, or null.
  ops::RandomStream* captured_stream() const {
    const runtime::Capture* capture = runtime::Capture::current();
    const bool is_drawn_from = capture != nullptr && is_default_ && capture->device().index() == device_.index();
    return is_drawn_from ? ops::RandomStream::current() : nullptr;
  }

  Generator* clone_impl() const override { return new Generator(device_.index(), key_); }

  ops::RandomKey key_;
  bool is_default_;
};

// Guards the default generators, and every draw.
std::recursive_mutex mutex;
// A forked DataLoader worker seeds them, so it must not inherit the mutex from a thread that does not exist there.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { new (&mutex) std::recursive_mutex; });
uint64_t default_seed = c10::default_rng_seed_val;

std::map<c10::DeviceIndex, at::Generator>& defaults() {
  static auto* all = new std::map<c10::DeviceIndex, at::Generator>;
  return *all;
}

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  const std::scoped_lock lock(mutex);
  at::Generator& generator = defaults()[index];
  if (!generator.defined())
    generator = at::make_generator<Generator>(index, ops::RandomKey{default_seed, 0}, /*is_default=*/true);
  return generator;
}

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(index, ops::RandomKey{c10::default_rng_seed_val, 0});
}

void seed_default_generators(uint64_t seed) {
  const std::scoped_lock lock(mutex);
  default_seed = seed;
  for (auto& [index, generator] : defaults()) generator.set_current_seed(seed);
}

ops::RandomKey draw_key(const std::optional<at::Generator>& given, c10::DeviceIndex index, uint64_t draws) {
  const std::scoped_lock lock(mutex);
  // Borrowed, since a count that changes may need the GIL.
  c10::GeneratorImpl& generator =
      *(given && given->defined() ? *given : default_generator(index)).unsafeGetGeneratorImpl();
  check(generator.device().type() == kTpu, "Expected a 'tpu' device type for generator but found '",
        c10::DeviceTypeName(generator.device().type(), true), "'; use torch.Generator(device=\"tpu\")");
  const ops::RandomKey key{generator.current_seed(), generator.get_offset()};
  generator.set_offset(key.offset + draws * ops::kOffsetPerDraw);
  return key;
}

}  // namespace systolic::glue
