#include "exec/reported_sharding.h"

#include <boost/test/unit_test.hpp>

namespace systolic::exec {
namespace {

using pjrt::Message;
using Splits = std::vector<Sharding::Split>;

const Mesh kCube{1, {2, 2, 2}, range(8), range(8)};
const Type kMatrix{DType::f32, {8, 16}};

std::string from_hex(std::string_view digits) {
  std::string bytes;
  for (size_t i = 0; i < digits.size(); i += 2)
    bytes += static_cast<char>(std::stoi(std::string(digits.substr(i, 2)), nullptr, 16));
  return bytes;
}

Splits splits_in(const std::string& reply) {
  return reported_sharding(pjrt::MessageReader(reply), kCube, kMatrix).splits;
}

Message mesh_message(const Dims& sizes) {
  Message mesh;
  for (const int64_t size : sizes) mesh.message(1, Message().string(1, "axis").integer(2, size));
  return mesh;
}

// Its rows are split along one axis, and its columns are not.
Message rows_split(const Message& mesh, const Message& axis) {
  return Message().message(2, mesh).message(3, Message().message(1, axis)).message(3, {});
}

std::string named_reply(const Message& sharding) { return Message().message(14, sharding).bytes(); }

BOOST_AUTO_TEST_CASE(both_forms_of_a_sharding_read_alike) {
  // Recorded from xla-cpu-pjrt 0.0.1 and from jaxlib 0.12.2.
  const std::string axes = "12180a060a02613010020a060a02613110020a060a0261321002";
  const std::tuple<std::string, std::string, Splits> recorded[] = {
      {"08031a0204024a02020452020100",
       "722c" + axes + "1a0a0a0208010a02080210011a040a001001",
       {{0, 1}, {0, 2}, {1, 0}}},
      {"08031a0301020430014a0108520100", "7224" + axes + "1a0210011a040a001001", {{1, 0}}},
      {"08031a0208014a02020452020100",
       "722c" + axes + "1a0c0a0208010a0208020a0010011a021001",
       {{0, 1}, {0, 2}, {0, 0}}},
      {"08031a0304010230014a02020452020100", "722a" + axes + "1a0a0a0208010a02080210011a021001", {{0, 1}, {0, 2}}},
      {"", "72021200", {}},
  };
  for (const auto& [grid, names, splits] : recorded) {
    BOOST_TEST((splits_in(from_hex(grid)) == splits));
    BOOST_TEST((splits_in(from_hex(names)) == splits));
  }
}

BOOST_AUTO_TEST_CASE(xlas_mesh_may_merge_and_reorder_ours) {
  BOOST_TEST(
      (splits_in(named_reply(rows_split(mesh_message({2, 4}), Message().integer(1, 1)))) == Splits{{0, 1}, {0, 2}}));
  const Message middle = Message().message(2, Message().integer(1, 2).integer(2, 2));
  BOOST_TEST((splits_in(named_reply(rows_split(mesh_message({8}), middle))) == Splits{{0, 1}}));

  Message listed = mesh_message({2, 4});
  for (const int64_t device : {0, 2, 4, 6, 1, 3, 5, 7}) listed.integer(2, device);
  const Message transposed =
      mesh_message({2, 4}).message(3, Message().integer(1, 4).integer(1, 2).integer(2, 1).integer(2, 0));
  for (const Message& mesh : {listed, transposed})
    BOOST_TEST((splits_in(named_reply(rows_split(mesh, {}))) == Splits{{0, 2}}));
}

BOOST_AUTO_TEST_CASE(a_sharding_that_is_not_understood_raises) {
  const Message mesh = mesh_message({2, 4});
  const Message rows = Message().integer(1, 3).integer(3, 8).integer(3, 1);
  const std::string replies[] = {
      // A later form; one device's; a manual one; tiles with no kind; no devices; an order that is none.
      Message().message(15, {}).bytes(),
      Message().integer(1, 1).integer(3, 1).integer(4, 0).bytes(),
      Message().integer(1, 4).bytes(),
      Message().integer(3, 8).integer(3, 1).bytes(),
      rows.bytes(),
      Message(rows).integer(9, 8).integer(10, 1).bytes(),
      // Partial sums, in each form; manual axes; one device's.
      Message(rows).integer(3, 1).integer(8, 6).integer(9, 8).integer(10, 0).bytes(),
      named_reply(rows_split(mesh, {}).message(5, {})),
      named_reply(rows_split(mesh, {}).message(7, {})),
      named_reply(Message().message(2, Message().integer(2, 3))),
      // Another size of mesh; an axis that it lacks; another rank; a reply that is cut short.
      named_reply(rows_split(mesh_message({2, 2}), {})),
      named_reply(rows_split(mesh, Message().integer(1, 2))),
      named_reply(rows_split(mesh, {}).message(3, {})),
      named_reply(rows_split(mesh, {})).substr(0, 20),
  };
  for (const std::string& reply : replies) BOOST_CHECK_THROW(splits_in(reply), Error);
}

BOOST_AUTO_TEST_CASE(shardings_must_agree_with_the_sizes_of_the_results) {
  const std::string rows = named_reply(rows_split(mesh_message({2, 4}), {}));
  const auto program = [](const Message& module) { return Message().message(1, module).bytes(); };
  const std::string pair = program(Message().message(12, Message().integer(1, 2).string(5, rows).string(5, "")));
  const std::vector<Sharding> expected{{{{0, 0}}}, {}};
  BOOST_TEST((reported_shardings(pair, {{4, 16}, {8, 16}}, kCube, {kMatrix, kMatrix}) == expected));
  BOOST_CHECK_THROW(reported_shardings(pair, {{4, 16}, {4, 16}}, kCube, {kMatrix, kMatrix}), Error);
  BOOST_CHECK_THROW(reported_shardings(pair, {{4, 16}}, kCube, {kMatrix}), Error);
  BOOST_CHECK_THROW(reported_shardings(program({}), {{8, 16}}, kCube, {kMatrix}), Error);
}

}  // namespace
}  // namespace systolic::exec
