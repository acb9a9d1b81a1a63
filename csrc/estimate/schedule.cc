#include "estimate/schedule.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "estimate/layout.h"

namespace systolic::estimate {
namespace {

using Order = std::vector<size_t>;

constexpr size_t kNone = SIZE_MAX;
// An array that is used up this soon, and takes at most half of v6e's vector memory, stays there.
constexpr int64_t kMostMomentsOnChip = 2;
constexpr int64_t kMostBytesOnChip = 64 << 20;

class Scheduler {
 public:
  Scheduler(const Dataflow& flow, bool is_loop_body)
      : flow_(flow),
        fused_(fused(flow)),
        writers_(flow.steps.size(), kNone),
        readers_(flow.steps.size()),
        bytes_(flow.steps.size()),
        is_output_(flow.steps.size()) {
    for (size_t k = 0; k < fused_.kernels.size(); ++k) {
      const Kernel& kernel = fused_.kernels[k];
      for (const Access& read : kernel.reads) readers_[read.array].push_back(k);
      for (const Access& write : kernel.writes) {
        writers_[write.array] = k;
        bytes_[write.array] = padded_bytes(flow.steps[write.array].type);
      }
      const Step& step = flow.steps[kernel.step];
      for (const Dataflow& body : step.bodies)
        bodies_[kernel.step].push_back(Scheduler(body, step.op == Op::while_loop).best());
    }
    for (const size_t output : flow.outputs) {
      is_output_[fused_.arrays[output]] = true;
      if (is_loop_body) bytes_[fused_.arrays[output]] = 0;
    }
    for (const Alias& alias : flow.aliases) bytes_[fused_.arrays[flow.outputs[alias.output]]] = 0;
  }

  Schedule best() {
    std::vector<Schedule> all;
    for (const Order& order : {greedy_order(), depth_first_order()}) all.push_back(in(order));
    Schedule& least = *std::ranges::min_element(all, {}, &Schedule::peak_bytes);
    least.bodies = std::move(bodies_);
    return std::move(least);
  }

 private:
  // XLA's list scheduler: of the kernels that are ready, the one that frees the most.
  Order greedy_order() const {
    const std::vector<Kernel>& kernels = fused_.kernels;
    std::vector<size_t> unread(flow_.steps.size());
    for (size_t array = 0; array < unread.size(); ++array)
      unread[array] = readers_[array].size() + (is_output_[array] ? 1 : 0);
    std::vector<int64_t> growth(kernels.size());
    std::vector<size_t> missing(kernels.size());
    std::vector<bool> is_done(kernels.size());
    std::set<std::pair<int64_t, size_t>> ready;
    for (size_t k = 0; k < kernels.size(); ++k) {
      for (const Access& write : kernels[k].writes) growth[k] += bytes_[write.array];
      for (const Access& read : kernels[k].reads) {
        growth[k] -= unread[read.array] == 1 ? bytes_[read.array] : 0;
        missing[k] += writers_[read.array] != kNone ? 1 : 0;
      }
      if (missing[k] == 0) ready.emplace(growth[k], k);
    }
    Order order;
    while (!ready.empty()) {
      const size_t next = order.emplace_back(ready.extract(ready.begin()).value().second);
      is_done[next] = true;
      for (const Access& read : kernels[next].reads) {
        if (--unread[read.array] != 1 || is_output_[read.array]) continue;
        const size_t last = *std::ranges::find_if(readers_[read.array], [&](size_t k) { return !is_done[k]; });
        const bool is_ready = ready.erase({growth[last], last}) > 0;
        growth[last] -= bytes_[read.array];
        if (is_ready) ready.emplace(growth[last], last);
      }
      for (const Access& write : kernels[next].writes) {
        for (const size_t reader : readers_[write.array]) {
          if (--missing[reader] == 0) ready.emplace(growth[reader], reader);
        }
      }
    }
    return order;
  }

  // Each output as soon as it can be had, and nothing before it is needed.
  Order depth_first_order() const {
    Order order;
    std::vector<bool> is_seen(fused_.kernels.size());
    std::vector<std::pair<size_t, size_t>> path;
    const auto enter = [&](size_t array) {
      const size_t kernel = writers_[array];
      if (kernel == kNone || is_seen[kernel]) return;
      is_seen[kernel] = true;
      path.emplace_back(kernel, 0);
    };
    for (const size_t output : flow_.outputs) {
      for (enter(fused_.arrays[output]); !path.empty();) {
        const auto [kernel, visited] = path.back();
        const std::vector<Access>& reads = fused_.kernels[kernel].reads;
        ++path.back().second;
        if (visited < reads.size()) {
          enter(reads[reads.size() - 1 - visited].array);
        } else {
          order.push_back(kernel);
          path.pop_back();
        }
      }
    }
    return order;
  }

  Schedule in(const Order& order) const {
    Schedule schedule{{{}, fused_.arrays}, {}};
    for (const size_t kernel : order) schedule.fused.kernels.push_back(fused_.kernels[kernel]);
    join_neighbours(schedule.fused, flow_);
    schedule.is_on_chip.resize(flow_.steps.size());
    for (Lifetime one : lifetimes_in(schedule.fused.kernels)) {
      // A launch is given its outputs' memory when it starts.
      if (is_output_[one.array]) one.first = 0;
      schedule.is_on_chip[one.array] = stays_on_chip(one, schedule.fused.kernels);
      if (!schedule.is_on_chip[one.array]) schedule.lifetimes.push_back(one);
    }
    std::vector<int64_t> changes(schedule.fused.kernels.size() + 1);
    for (const Lifetime& one : schedule.lifetimes) {
      changes[one.first] += one.bytes;
      changes[one.last + 1] -= one.bytes;
    }
    int64_t in_use = 0;
    for (int64_t moment = 0; moment < std::ssize(schedule.fused.kernels); ++moment) {
      in_use += changes[moment];
      const auto bodies = bodies_.find(schedule.fused.kernels[moment].step);
      const int64_t inside = bodies == bodies_.end() ? 0 : bodies->second[largest_body(bodies->second)].peak_bytes;
      if (in_use + inside > schedule.peak_bytes)
        std::tie(schedule.peak_bytes, schedule.peak_moment) = std::pair(in_use + inside, moment);
    }
    return schedule;
  }

  bool stays_on_chip(const Lifetime& one, const std::vector<Kernel>& kernels) const {
    if (is_output_[one.array] || one.bytes > kMostBytesOnChip || one.last - one.first > kMostMomentsOnChip)
      return false;
    return std::none_of(kernels.begin() + one.first, kernels.begin() + one.last + 1,
                        [&](const Kernel& kernel) { return bodies_.contains(kernel.step); });
  }

  std::vector<Lifetime> lifetimes_in(const std::vector<Kernel>& kernels) const {
    std::vector<Lifetime> all(flow_.steps.size());
    const int64_t end = std::ssize(kernels) - 1;
    for (int64_t moment = 0; moment <= end; ++moment) {
      for (const Access& read : kernels[moment].reads) all[read.array].last = is_output_[read.array] ? end : moment;
      for (const Access& write : kernels[moment].writes)
        all[write.array] = {write.array, moment, is_output_[write.array] ? end : moment, bytes_[write.array]};
    }
    // What is overwritten on the way to an output is in that output's memory from the start.
    std::vector<bool> is_in_output = is_output_;
    for (int64_t moment = end; moment >= 0; --moment) {
      std::set<size_t> placed;
      for (const auto& [result, operand] : kernels[moment].overwrites) {
        Lifetime& old = all[operand];
        const bool is_free = old.last == moment && old.first < moment && !is_output_[operand];
        if (!is_free || old.bytes != all[result].bytes || !placed.insert(result).second) continue;
        --old.last;
        is_in_output[operand] = is_in_output[result];
      }
    }
    std::erase_if(all, [&](const Lifetime& one) { return is_in_output[one.array] && !is_output_[one.array]; });
    std::erase_if(all, [](const Lifetime& one) { return one.bytes == 0; });
    return all;
  }

  const Dataflow& flow_;
  const Fused fused_;
  // These four are by array. Kernels are named by their position in fused_.
  std::vector<size_t> writers_;
  std::vector<std::vector<size_t>> readers_;
  // 0 for one that takes no memory of its own.
  std::vector<int64_t> bytes_;
  std::vector<bool> is_output_;
  std::map<size_t, std::vector<Schedule>> bodies_;
};

}  // namespace

Schedule schedule_of(const Dataflow& flow) { return Scheduler(flow, false).best(); }

size_t largest_body(const std::vector<Schedule>& bodies) {
  return std::ranges::max_element(bodies, {}, &Schedule::peak_bytes) - bodies.begin();
}

}  // namespace systolic::estimate
