#include "sharding/partition.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace shardstep {
namespace {

// How far over its even share a rank may go to keep a matrix whole.
constexpr double kSlack = 1.03;

// While it plans, a tensor's bounds hold each rank's size, one place to the right.
class KindPlanner {
 public:
  KindPlanner(const std::vector<ZeroTensor>& tensors, Partition& partition,
              std::vector<double>& work)
      : tensors_(&tensors), partition_(&partition), work_(&work), held_(work.size()) {}

  void plan(std::vector<std::size_t> members) {
    std::int64_t total = 0;
    for (const std::size_t index : members) total += (*tensors_)[index].size;
    room_ = static_cast<std::int64_t>(kSlack * static_cast<double>(total) /
                                      static_cast<double>(held_.size()));
    std::ranges::stable_sort(members, std::greater{}, [&](std::size_t index) {
      return (*tensors_)[index].work / static_cast<double>((*tensors_)[index].units);
    });
    std::vector<std::size_t> rest;
    for (const std::size_t index : members) {
      if ((*tensors_)[index].work == 0 || !place_whole(index)) rest.push_back(index);
    }
    pour(rest, total);
  }

 private:
  // Hands each unit to the least busy rank that has room, or changes nothing.
  bool place_whole(std::size_t index) {
    const ZeroTensor& tensor = (*tensors_)[index];
    const std::int64_t size = tensor.size / tensor.units;
    std::int64_t places = 0;
    for (const std::int64_t held : held_) places += (room_ - held) / size;
    if (places < tensor.units) return false;
    for (std::int64_t unit = 0; unit < tensor.units; ++unit) {
      std::size_t best = held_.size();
      for (std::size_t rank = 0; rank < held_.size(); ++rank) {
        if (held_[rank] + size <= room_ &&
            (best == held_.size() || (*work_)[rank] < (*work_)[best]))
          best = rank;
      }
      held_[best] += size;
      (*work_)[best] += tensor.work / static_cast<double>(tensor.units);
      (*partition_)[index][best + 1] += size;
    }
    return true;
  }

  // Fills the ranks in order up to an even share, cutting wherever one is full.
  void pour(const std::vector<std::size_t>& members, std::int64_t total) {
    const std::int64_t level = round_up(total, std::ssize(held_)) / std::ssize(held_);
    std::size_t rank = 0;
    for (const std::size_t index : members) {
      const std::int64_t size = (*tensors_)[index].size;
      for (std::int64_t left = size; left > 0;) {
        while (held_[rank] >= level && rank + 1 < held_.size()) ++rank;
        // Aligned cuts keep large tensors on the kernels' fast path.
        const std::int64_t wanted =
            round_up(std::max<std::int64_t>(level - held_[rank], 1), size >= 4096 ? 8 : 1);
        const std::int64_t taken = rank + 1 == held_.size() ? left : std::min(left, wanted);
        (*partition_)[index][rank + 1] += taken;
        held_[rank] += taken;
        left -= taken;
      }
    }
  }

  const std::vector<ZeroTensor>* tensors_;
  Partition* partition_;
  std::vector<double>* work_;
  std::vector<std::int64_t> held_;
  std::int64_t room_ = 0;
};

}  // namespace

Partition plan_zero(const std::vector<ZeroTensor>& tensors, int world_size) {
  Partition partition(tensors.size(), Bounds(world_size + 1));
  std::map<ZeroTensor::Kind, std::vector<std::size_t>> kinds;
  for (std::size_t index = 0; index < tensors.size(); ++index)
    kinds[tensors[index].kind].push_back(index);
  std::vector<double> work(world_size);
  for (const auto& [kind, members] : kinds) KindPlanner(tensors, partition, work).plan(members);
  for (Bounds& bounds : partition) std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
  return partition;
}

}  // namespace shardstep
