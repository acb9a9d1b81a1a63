#pragma once

#include <ranges>
#include <string_view>
#include <vector>

namespace systolic {

// The parts of a text between single spaces.
inline std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  for (const auto word : text | std::views::split(' ')) words.emplace_back(word.begin(), word.end());
  return words;
}

}  // namespace systolic
