#include <boost/test/unit_test.hpp>
#include <future>
#include <random>

#include "device.h"
#include "ir/control.h"
#include "ir/elementwise.h"
#include "ir/structure.h"
#include "runtime/host_values.h"

namespace systolic::testing {
namespace {

using runtime::DeviceStorage;

struct Pair : DeviceStorage {
  Pair(runtime::Device& device, Value contents) : DeviceStorage(device, 8) { set_contents(std::move(contents)); }
};

// Fails or waits on request.
struct Obstinate : exec::ForwardingExecutor {
  using ForwardingExecutor::ForwardingExecutor;

  exec::Executable compile(const std::shared_ptr<const Program>& program, const exec::Options& options) override {
    if (holds_next_compile.exchange(false)) {
      is_holding.set_value();
      may_go_on.get_future().wait();
    }
    return inner()->compile(program, options);
  }
  bool can_allocate(int64_t) override { return has_memory; }

  std::atomic<bool> has_memory = true;
  std::atomic<bool> holds_next_compile = false;
  std::promise<void> is_holding;
  std::promise<void> may_go_on;
};

struct Fixture : TestDevice {
  Fixture() {
    runtime.wrap_executor([&](auto inner) {
      const auto outer = std::make_shared<Obstinate>(std::move(inner));
      executor = outer.get();
      return outer;
    });
  }

  Obstinate* executor = nullptr;
};

BOOST_FIXTURE_TEST_SUITE(pending_work, Fixture)

BOOST_AUTO_TEST_CASE(one_read_runs_everything_that_is_alive) {
  const Value x = upload({1, 2}, {2});
  const Pair doubled(device(), x * 2);
  const Pair squared(device(), x * x);
  BOOST_TEST(read(doubled.contents()) == (std::vector{2, 4}));
  BOOST_TEST(read(squared.contents()) == (std::vector{1, 4}));
  BOOST_TEST(runtime.counts.now().executions == 1);
}

BOOST_AUTO_TEST_CASE(a_buffer_that_is_still_held_survives_its_update_with_no_new_program) {
  Pair weight(device(), upload({1, 2}, {2}));
  weight.set_contents(weight.contents() + 7);
  device().synchronize();

  const Value snapshot = weight.contents();
  weight.set_contents(weight.contents() + 7);
  BOOST_TEST(read(weight.contents()) == (std::vector{15, 16}));
  BOOST_TEST(read(snapshot) == (std::vector{8, 9}));
  BOOST_TEST(runtime.counts.now().compilations == 1);
}

BOOST_AUTO_TEST_CASE(a_program_that_does_not_compile_spoils_only_its_own_results) {
  Pair weight(device(), upload({1, 2}, {2}));
  const Pair broken(device(), custom_call("NoSuchRoutine", {weight.contents()}, {weight.contents().type()})[0]);
  weight.set_contents(weight.contents() + 1);
  const Pair other(device(), weight.contents() * 10);

  BOOST_CHECK_THROW(read(broken.contents()), Error);
  BOOST_TEST(read(weight.contents()) == (std::vector{2, 3}));
  BOOST_TEST(read(other.contents()) == (std::vector{20, 30}));
  BOOST_CHECK_THROW(read(broken.contents()), Error);
  BOOST_CHECK_NO_THROW(device().synchronize());
}

BOOST_AUTO_TEST_CASE(a_program_with_no_memory_leaves_the_last_values) {
  Pair weight(device(), upload({1, 2}, {2}));
  weight.set_contents(weight.contents() + sum(iota({1000, 2}, 0), {0}));
  executor->has_memory = false;
  BOOST_CHECK_EXCEPTION(device().synchronize(), Error,
                        [](const Error& error) { return error.kind() == ErrorKind::out_of_memory; });
  BOOST_TEST(read(weight.contents()) == (std::vector{1, 2}));
}

BOOST_AUTO_TEST_CASE(a_value_that_another_thread_computes_during_a_compile_is_not_computed_again) {
  const Value x = upload({1, 2}, {2});
  const Value shared = x * x;
  const Value wanted = shared + x;
  executor->holds_next_compile = true;
  auto other = std::async(std::launch::async, [&] { return read(wanted); });
  executor->is_holding.get_future().wait();
  BOOST_TEST(read(shared) == (std::vector{1, 4}));
  const Array* computed = shared.node()->array.get();
  executor->may_go_on.set_value();
  BOOST_TEST(other.get() == (std::vector{2, 6}));
  BOOST_TEST(shared.node()->array.get() == computed);
}

BOOST_AUTO_TEST_CASE(a_storage_is_found_from_any_address_inside_it) {
  const Pair storage(device(), upload({1, 2}, {2}));
  const auto [found, offset] = DeviceStorage::at(static_cast<const char*>(storage.address()) + 4);
  BOOST_TEST(found == &storage);
  BOOST_TEST(offset == 4);
  BOOST_CHECK_THROW(DeviceStorage::at(&storage), Error);
}

BOOST_AUTO_TEST_CASE(the_host_finds_the_integers_that_the_device_does) {
  const std::vector<std::function<Value(const Value&)>> steps{
      [](const Value& x) { return x * 1'000'003 - 7; },
      [](const Value& x) { return x.to(DType::s8).to(DType::s32) / (x % 3); },
      [](const Value& x) { return where(~(x < 0) & ne(x, 5), x.to(DType::u8).to(DType::s32), -x); },
      [](const Value& x) { return maximum(abs(x), iota(x.shape(), 1)) ^ slice_axis(x, 0, 0, 1); },
      [](const Value& x) { return transpose(x, {1, 0}); },
      [](const Value& x) { return reverse(x, {0}); },
      [](const Value& x) { return reshape(x, {x.size(1), x.size(0)}); },
      [](const Value& x) { return slice_axis(pad_axis(x, -100, 1, 2, 1), 1, 1, x.size(1) + 3, 2); },
      [](const Value& x) { return concatenate({x, reverse(x, {1})}, 0); },
      [](const Value& x) {
        return dynamic_update_axis(x, dynamic_slice_axis(x, 0, input(99, DType::s32), 1), 0, input(1, DType::s32));
      },
  };
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same cases every run.
  for (int round = 0; round < 30; ++round) {
    std::vector<int32_t> numbers(12);
    for (int32_t& number : numbers) number = static_cast<int32_t>(random() % 600) - 300;
    Value x = upload(numbers, {3, 4});
    for (int i = 0; i < 4; ++i) x = steps[random() % steps.size()](x);
    const std::vector<int64_t> known = runtime::host_values(x).value_or(std::vector<int64_t>());
    BOOST_TEST(std::vector<int32_t>(known.begin(), known.end()) == read(x));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace systolic::testing
