#include "exec/compile_pool.h"

#include <boost/test/unit_test.hpp>
#include <future>
#include <latch>

#include "exec/executable_cache.h"
#include "ir/elementwise.h"

namespace systolic::testing {
namespace {

BOOST_AUTO_TEST_SUITE(compile_pool)

BOOST_AUTO_TEST_CASE(jobs_beyond_its_size_wait_for_a_thread) {
  struct Shared {
    std::latch started{3};
    std::latch may_end{1};
    std::latch ended{13};
    std::atomic<int> queued_runs = 0;
  };
  const auto shared = std::make_shared<Shared>();
  const auto pool = std::make_shared<exec::CompilePool>(3);
  for (int i = 0; i < 3; ++i) {
    pool->submit([shared] {
      shared->started.count_down();
      shared->may_end.wait();
      shared->ended.count_down();
    });
  }
  shared->started.wait();
  for (int i = 0; i < 10; ++i) {
    pool->submit([shared] {
      ++shared->queued_runs;
      shared->ended.count_down();
    });
  }
  for (int i = 1; i <= 6; ++i) {
    BOOST_TEST(pool->run_one());
    BOOST_TEST(shared->queued_runs == i);
  }
  shared->may_end.count_down();
  shared->ended.wait();
  BOOST_TEST(!pool->run_one());
}

std::shared_ptr<const Program> program_of_size(int64_t size) {
  return trace({{DType::f32, {size}}}, [](const Values& x) { return Values{-x[0]}; }).program;
}

// Compiles nothing. With blocks, a program needs three pieces, which it shares with all the others.
struct Splitting : exec::ForwardingExecutor, std::enable_shared_from_this<Splitting> {
  explicit Splitting(exec::ExecutableCache& cache) : ForwardingExecutor(nullptr), cache(cache) {}

  exec::Executable compile(const std::shared_ptr<const Program>& program, const exec::Options& options) override {
    ++compiles;
    const auto whole = std::make_shared<const exec::Options>(exec::Options{.shares_blocks = false});
    for (int64_t size = 1; options.shares_blocks && size <= 3; ++size) {
      const exec::ExecutableCache::Key key{program_of_size(size), whole, shared_from_this()};
      cache.wait_within_compile(key, cache.request(key).future);
    }
    return {program};
  }

  exec::ExecutableCache& cache;
  std::atomic<int> compiles = 0;
};

BOOST_AUTO_TEST_CASE(programs_that_wait_for_their_pieces_need_only_one_thread) {
  exec::ExecutableCache cache(1);
  const auto executor = std::make_shared<Splitting>(cache);
  const auto options = std::make_shared<const exec::Options>();
  std::vector<exec::ExecutableCache::Future> futures;
  for (int64_t size = 1; size <= 8; ++size)
    futures.push_back(cache.request({program_of_size(size), options, executor}).future);
  for (const auto& future : futures) BOOST_TEST(future.get()->program != nullptr);
  BOOST_TEST(executor->compiles == 8 + 3);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace systolic::testing
