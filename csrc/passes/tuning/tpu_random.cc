// XLA interleaves Philox's four words along a last axis of size 4, which a TPU pads and then has to lay out anew. Here
// each element is a function of its own flat index, and so fuses into whatever uses it.
//
// That function is Threefry-4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), since Philox needs
// the high halves of products, for which a TPU has no instruction. So a seed gives other numbers there than elsewhere.
#include <array>

#include "passes/tuning/rules.h"

namespace systolic::tuning {
namespace {

using Words = std::array<Value, 4>;

// One more than the paper needs to pass BigCrush.
constexpr int kRounds = 13;
constexpr int64_t kKeyParity = 0x1BD11BDA;
constexpr std::array<std::array<int, 2>, 8> kRotations{
    {{10, 26}, {11, 21}, {13, 27}, {23, 5}, {6, 20}, {17, 11}, {25, 10}, {18, 20}}};

Words threefry(const Words& key, Words x) {
  const std::array schedule{key[0], key[1], key[2], key[3], key[0] ^ key[1] ^ key[2] ^ key[3] ^ kKeyParity};
  const auto mix = [&](size_t a, size_t b, int rotation) {
    x[a] = x[a] + x[b];
    x[b] = (shift_left(x[b], rotation) | shift_right_logical(x[b], 32 - rotation)) ^ x[a];
  };
  for (int round = 0; round < kRounds; ++round) {
    if (round % 4 == 0) {
      for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] + schedule[(round / 4 + i) % schedule.size()];
      x[3] = x[3] + round / 4;
    }
    const auto [first, second] = kRotations[round % kRotations.size()];
    mix(0, round % 2 == 0 ? 1 : 3, first);
    mix(2, round % 2 == 0 ? 3 : 1, second);
  }
  return x;
}

Value flat_index(const Dims& shape) {
  const Dims strides = contiguous_strides(shape);
  Value index = zeros({DType::u32, shape});
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis)
    index = index + iota(shape, axis, DType::u32) * strides[axis];
  return index;
}

}  // namespace

Value random_bits_by_element(const Value& node) {
  if (node.op() != Op::result || node.input(0).op() != Op::random_bits || node.numel() > UINT32_MAX) return node;
  const Value state = node.input(0).input(0);
  const auto half = [&](int64_t word, int shift) {
    return shift_right_logical(slice_at(state, 0, word), shift).to(DType::u32);
  };
  const Words bits = threefry({half(0, 0), half(0, 32), half(2, 0), half(2, 32)},
                              {flat_index(node.shape()), constant(0, DType::u32), half(1, 0), half(1, 32)});
  if (node.dtype() != DType::u64) return bits[0].to(node.dtype());
  return shift_left(bits[2].to(DType::u64), 32) | bits[0].to(DType::u64);
}

}  // namespace systolic::tuning
