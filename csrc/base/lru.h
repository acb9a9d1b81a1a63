#pragma once

#include <algorithm>
#include <list>
#include <unordered_map>
#include <utility>

namespace systolic {

// A map that forgets what was least recently used.
template <class Key, class Item, class Hash = std::hash<Key>>
class Lru {
 public:
  Item* find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  // Keeps at most `capacity` entries, and always the new one.
  Item& put(const Key& key, Item item, size_t capacity) {
    if (Item* existing = find(key)) return *existing = std::move(item);
    shrink_to(std::max<size_t>(capacity, 1) - 1);
    entries_.emplace_front(key, std::move(item));
    index_.emplace(key, entries_.begin());
    return entries_.front().second;
  }

  size_t size() const { return entries_.size(); }

  void shrink_to(size_t count) {
    while (entries_.size() > count) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
  }

  template <class Predicate>
  void erase_if(const Predicate& holds_for_key) {
    std::erase_if(index_, [&](const auto& entry) { return holds_for_key(entry.first); });
    entries_.remove_if([&](const auto& entry) { return holds_for_key(entry.first); });
  }

  void clear() { shrink_to(0); }

 private:
  using Entries = std::list<std::pair<Key, Item>>;
  Entries entries_;
  std::unordered_map<Key, typename Entries::iterator, Hash> index_;
};

}  // namespace systolic
