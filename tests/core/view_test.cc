#include "views/view.h"

#include <boost/test/unit_test.hpp>
#include <numeric>
#include <random>
#include <set>

#include "device.h"
#include "ir/structure.h"
#include "stablehlo/printer.h"

namespace systolic::testing {
namespace {

using views::View;

const Dims kStorageShape{4, 5, 6};

std::vector<int32_t> counting(int64_t count, int32_t first) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

// The definition of a view, element by element.
std::vector<int32_t> addresses(const View& view) {
  std::vector<int32_t> all{static_cast<int32_t>(view.offset)};
  for (int64_t axis = 0; axis < view.type.rank(); ++axis) {
    for (const int32_t start : std::exchange(all, {})) {
      for (int64_t i = 0; i < view.type.shape[axis]; ++i)
        all.push_back(static_cast<int32_t>(start + i * view.strides[axis]));
    }
  }
  return all;
}

View random_view(std::mt19937& random) {
  const Dims likely_strides{0, 1, 1, 1, 2, 3, 6, 6, 7, 12, 30, 30, 31, 60};
  while (true) {
    View view{{DType::s32, {}}, {}, static_cast<int64_t>(random() % 2 == 0 ? 0 : random() % 60)};
    for (size_t rank = random() % 4; rank > 0; --rank) {
      view.type.shape.push_back(1 + static_cast<int64_t>(random() % 6));
      view.strides.push_back(likely_strides[random() % likely_strides.size()]);
    }
    if (view.reach() <= 4 * product(kStorageShape)) return view;
  }
}

std::string text_of_read(const View& view) {
  const auto body = [&](const Values& in) { return Values{views::read(in[0], view)}; };
  return to_stablehlo(*trace({{DType::s32, kStorageShape}}, body).program);
}

BOOST_AUTO_TEST_SUITE(view)

BOOST_AUTO_TEST_CASE(any_strides_read_and_write_the_elements_that_they_address) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same cases every run.
  const std::vector<int32_t> stored = counting(product(kStorageShape), 0);
  const Value contents = on_device(stored, kStorageShape);
  Values actual;
  std::vector<int32_t> expected;
  for (int trial = 0; trial < 150; ++trial) {
    const View view = random_view(random);
    const std::vector<int32_t> places = addresses(view);
    actual.push_back(flatten(views::read(contents, view)));
    expected.insert(expected.end(), places.begin(), places.end());
    if (std::set(places.begin(), places.end()).size() < places.size()) continue;

    const std::vector<int32_t> update = counting(view.type.numel(), 1000);
    actual.push_back(
        flatten(views::write(contents, contents.type().bytes(), view, on_device(update, view.type.shape))));
    std::vector<int32_t> written = stored;
    for (size_t i = 0; i < places.size(); ++i) written[places[i]] = update[i];
    expected.insert(expected.end(), written.begin(), written.end());
  }
  BOOST_TEST(on_host(concatenate(actual, 0)) == expected, boost::test_tools::per_element());
}

BOOST_AUTO_TEST_CASE(only_overlapping_windows_need_a_gather) {
  const auto gathers = [](const View& view) { return text_of_read(view).find("gather") != std::string::npos; };
  BOOST_TEST(!gathers({{DType::s32, {6, 4, 5}}, {1, 30, 6}}));
  BOOST_TEST(!gathers({{DType::s32, {4, 2, 3}}, {30, 12, 2}, 7}));
  BOOST_TEST(!gathers({{DType::s32, {5}}, {7}}));
  BOOST_TEST(gathers({{DType::s32, {5, 3}}, {2, 1}}));
}

BOOST_AUTO_TEST_CASE(a_small_window_moves_without_changing_the_program) {
  const auto column = [](int64_t index) { return text_of_read({{DType::s32, {4, 5}}, {30, 6}, index}); };
  BOOST_TEST(column(0) == column(5));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace systolic::testing
