#include <boost/test/unit_test.hpp>

#include "device.h"
#include "ir/control.h"
#include "ir/elementwise.h"
#include "ir/structure.h"
#include "stablehlo/printer.h"
#include "stablehlo/syntax.h"

namespace systolic::testing {
namespace {

Function traced(const Body& body) { return trace({{DType::f32, {2, 3}}, {DType::f32, {2, 3}}}, body); }

bool same_program(const Body& a, const Body& b) { return *traced(a).program == *traced(b).program; }

BOOST_AUTO_TEST_SUITE(ir)

BOOST_AUTO_TEST_CASE(a_number_is_an_input_and_a_literal_is_part_of_the_program) {
  const auto times = [](const Operand& factor) {
    return [factor](const Values& in) { return Values{in[0] * factor}; };
  };
  BOOST_TEST(same_program(times(Number(2.0)), times(Number(3.0))));
  BOOST_TEST(!same_program(times(2.0), times(3.0)));
}

BOOST_AUTO_TEST_CASE(wiring_and_attributes_tell_programs_apart) {
  const auto difference = [](int first) {
    return [first](const Values& in) { return Values{in[first] - in[1 - first]}; };
  };
  BOOST_TEST(!same_program(difference(0), difference(1)));
  const auto flipped = [](int axis) { return [axis](const Values& in) { return Values{reverse(in[0], {axis})}; }; };
  BOOST_TEST(!same_program(flipped(0), flipped(1)));
  BOOST_TEST(traced(flipped(0)).program->wiring_hash() == traced(flipped(1)).program->wiring_hash());
}

BOOST_AUTO_TEST_CASE(the_order_of_recording_does_not_matter) {
  const auto sum_of_branches = [](bool sine_first) {
    return [sine_first](const Values& in) {
      const Value early = sine_first ? sin(in[0]) : cos(in[1]);
      return Values{sine_first ? early + cos(in[1]) : sin(in[0]) + early};
    };
  };
  BOOST_TEST(same_program(sum_of_branches(true), sum_of_branches(false)));
}

BOOST_AUTO_TEST_CASE(a_chain_longer_than_the_stack_is_walked_and_freed) {
  constexpr size_t kLength = 1'000'000;
  const Function chain = traced([](const Values& in) {
    Value x = in[0];
    for (size_t i = 0; i < kLength; ++i) x = -x;
    return Values{x};
  });
  BOOST_TEST(chain.program->size() == kLength + 2);
}

BOOST_AUTO_TEST_CASE(moves_that_undo_each_other_leave_nothing) {
  const Value x = iota({2, 3, 4}, 0);
  BOOST_TEST(transpose(transpose(x, {1, 2, 0}), {2, 0, 1}).node() == x.node());
  BOOST_TEST(reshape(flatten(x), x.shape()).node() == x.node());
}

BOOST_AUTO_TEST_CASE(bad_shapes_are_refused_when_recorded) {
  BOOST_CHECK_THROW(iota(3) + iota(4), Error);
  BOOST_CHECK_THROW(reshape(iota(6), {4}), Error);
  BOOST_CHECK_THROW(transpose(iota({2, 2}, 0), {0, 0}), Error);
  BOOST_CHECK_THROW(slice_axis(iota(3), 0, 1, 5), Error);
  BOOST_CHECK_THROW(sin(iota(3)), Error);
}

BOOST_AUTO_TEST_CASE(floats_print_as_bits_and_text_stays_text) {
  const std::string text = to_stablehlo(*traced([](const Values& in) { return Values{in[0] * 0.1}; }).program);
  BOOST_TEST(text.find("dense<0x3DCCCCCD> : tensor<f32>") != std::string::npos);
  BOOST_TEST(syntax::quoted("a\"b\\\n") == R"("a\22b\5C\0A")");
}

BOOST_AUTO_TEST_CASE(loops_and_branches_use_values_from_outside) {
  const Value step = on_device({1, 10}, {2});
  const auto add_steps = [&](const Value& i, const Values& state) { return Values{state[0] + step * i + Number(100)}; };
  const Value total = for_loop(4, {zeros_like(step)}, add_steps)[0];
  BOOST_TEST(on_host(total) == (std::vector{406, 460}));

  const Function add = trace({step.type()}, [&](const Values& in) { return Values{in[0] + step}; });
  const Function negate = trace({step.type()}, [](const Values& in) { return Values{-in[0]}; });
  BOOST_TEST(on_host(branch(input(0, DType::s32), {add, negate}, {total})[0]) == (std::vector{407, 470}));
  BOOST_TEST(on_host(branch(input(1, DType::s32), {add, negate}, {total})[0]) == (std::vector{-406, -460}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace systolic::testing
