#include "params/param_table.hpp"

#include <algorithm>

#include "base/checks.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

void check_trainable(const ErrorLabel& label, const TensorView& weight) {
  check_operand(label, weight);
  if (weight.read_only) throw ValueError(cat(label, " is read-only, expected writable memory"));
  if (!is_dense(weight)) {
    throw ValueError(cat(label, " has gaps or overlaps itself (shape ", shape_text(weight.shape),
                         ", strides ", shape_text(weight.strides), "), expected a dense tensor"));
  }
}

void check_part(const ErrorLabel& label, const TensorView& local, const Part& part) {
  const std::int64_t size = checked_size(label, part.shape);
  if (part.start < 0 || part.start > part.stop || part.stop > size) {
    throw ValueError(cat(label, " is a shard from ", part.start, " to ", part.stop,
                         ", expected an interval within its ", size, " elements"));
  }
  if (local.size() < part.stop - part.start || !is_row_major(local)) {
    throw ValueError(cat(label, " is a shard with shape ", shape_text(local.shape), " and strides ",
                         shape_text(local.strides), ", expected at least ", part.stop - part.start,
                         " contiguous elements"));
  }
}

// Remembers the entry of each tensor listed so far.
class Repeats {
 public:
  std::optional<std::size_t> find(const Tensor& tensor) const {
    const auto [begin, end] = seen_.equal_range(tensor.data());
    for (auto it = begin; it != end; ++it) {
      if (same_tensor(it->second.first->view(), tensor.view())) return it->second.second;
    }
    return std::nullopt;
  }

  // Empty tensors may share an address without being one tensor.
  void add(const Tensor& tensor, std::size_t entry) {
    if (tensor.size() > 0) seen_.emplace(tensor.data(), std::pair{&tensor, entry});
  }

 private:
  std::unordered_multimap<void*, std::pair<const Tensor*, std::size_t>> seen_;
};

}  // namespace

ParamTable::ParamTable(std::string_view call, const std::vector<Group>& groups) {
  Repeats repeats;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const auto& [name, weight, state, part, state_interval] : groups[group].parameters) {
      const ErrorLabel label{call, "weight", &name};
      const std::size_t listing = entry_of_.size();
      if (listing == 0) device_ = weight.device();
      check_device(label, weight.view(), device_);

      std::optional<std::size_t> entry = repeats.find(weight);
      if (!listings_.emplace(name, listing).second && !entry) {
        throw ValueError(cat(call, ": two different tensors are named ", quote(name)));
      }
      if (!entry) {
        entry = kNoEntry;
        if (!std::holds_alternative<Frozen>(groups[group].rule)) {
          check_trainable(label, weight.view());
          entry = entries_.size();
          if (part) {
            check_part(label, weight.view(), *part);
            entries_.push_back({name,
                                weight,
                                part->shape,
                                {part->start, part->stop},
                                Placement::kShard,
                                group,
                                listing});
          } else {
            entries_.push_back({name,
                                weight,
                                weight.shape(),
                                {0, weight.size()},
                                Placement::kWhole,
                                group,
                                listing});
          }
        }
        repeats.add(weight, *entry);
      }
      entry_of_.push_back(*entry);
    }
  }
  check_apart(call);
}

void ParamTable::check_apart(std::string_view call) {
  for (std::size_t entry = 0; entry < entries_.size(); ++entry) {
    const Tensor& weight = entries_[entry].weight;
    if (weight.size() > 0) regions_.push_back({extent_of(weight.view()), entry});
  }
  std::ranges::stable_sort(regions_, {}, [](const Region& region) { return region.extent.begin; });
  for (std::size_t i = 1; i < regions_.size(); ++i) {
    if (regions_[i - 1].extent.overlaps(regions_[i].extent)) {
      throw ValueError(cat(call, ": weights ", quote(entries_[regions_[i - 1].entry].name), " and ",
                           quote(entries_[regions_[i].entry].name),
                           " overlap in memory, expected separate tensors or the very same one"));
    }
  }
}

std::vector<std::string> ParamTable::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const Entry& entry : entries_) names.push_back(entry.name);
  return names;
}

std::size_t ParamTable::listing_of(std::string_view call, const std::string& name) const {
  const auto found = listings_.find(name);
  if (found == listings_.end())
    throw ValueError(cat(call, ": no parameter is named ", quote(name)));
  return found->second;
}

void ParamTable::shard_state(const Partition& partition, int rank) {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    entries_[i].interval = interval_of(partition[i], rank);
    entries_[i].placement = Placement::kZero;
  }
}

void ParamTable::match(std::string_view call, Gradients gradients,
                       std::vector<const TensorView*>& matched) const {
  if (gradients.size() != entry_of_.size()) {
    throw ValueError(
        cat(call, ": got ", gradients.size(), " gradients, expected ", entry_of_.size()));
  }
  matched.assign(entries_.size(), nullptr);
  for (std::size_t listing = 0; listing < gradients.size(); ++listing) {
    const std::size_t index = entry_of_[listing];
    const std::optional<TensorView>& gradient = gradients[listing];
    if (!gradient || index == kNoEntry) continue;
    const Entry& entry = entries_[index];
    check_gradient(call, entry, *gradient);
    if (matched[index] == nullptr && (entry.interval.size() > 0 || entry.size() > 0))
      matched[index] = &*gradient;
  }
}

void ParamTable::check_gradient(std::string_view call, const Entry& entry,
                                const TensorView& gradient) const {
  const ErrorLabel label{call, "gradient of", &entry.name};
  check_operand(label, gradient);
  check_device(label, gradient, device_);
  check_shape(label, gradient, entry.weight.shape());
}

// The step would read such a gradient while it writes that weight. A weight may be its own
// gradient, since each element is read before it is written. Gaps may hold anything.
void ParamTable::check_apart_from(const std::vector<const TensorView*>& gradients) const {
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i] == nullptr || regions_.empty()) continue;
    const TensorView& gradient = *gradients[i];
    const Extent extent = extent_of(gradient);
    // Finds the last weight that begins before the gradient ends, with no branch to mispredict.
    const Region* region = regions_.data();
    for (std::size_t left = regions_.size(); left > 1; left -= left / 2) {
      region += (left / 2) * static_cast<std::size_t>(region[left / 2].extent.begin < extent.end);
    }
    if (region->extent.overlaps(extent) && is_dense(gradient) &&
        !same_tensor(gradient, entries_[i].weight.view())) {
      throw ValueError(cat(ErrorLabel{"step", "gradient of", &entries_[i].name},
                           " overlaps the weight ", quote(entries_[region->entry].name),
                           ", expected memory of its own"));
    }
  }
}

}  // namespace shardstep
