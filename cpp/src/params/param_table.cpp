#include "params/param_table.hpp"

#include <algorithm>
#include <iterator>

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

void check_shard(const ErrorLabel& label, const TensorView& local, const Part& part) {
  check_part(label, part);
  const bool is_box = part.box && std::ranges::equal(local.shape, part.box->size) &&
                      local.size() == part.stop - part.start;
  if (!is_box && (local.size() < part.stop - part.start || !is_row_major(local))) {
    throw ValueError(cat(label, " is a shard with shape ", shape_text(local.shape), " and strides ",
                         shape_text(local.strides), ", expected at least ", part.stop - part.start,
                         " contiguous elements"));
  }
}

// Remembers the row of each tensor listed so far.
class Repeats {
 public:
  std::optional<std::size_t> find(const Tensor& tensor) const {
    const auto [begin, end] = seen_.equal_range(tensor.data());
    for (auto it = begin; it != end; ++it) {
      if (same_tensor(it->second.first.view(), tensor.view())) return it->second.second;
    }
    return std::nullopt;
  }

  // Tensors without elements or memory may share an address without being one tensor.
  void add(const Tensor& tensor, std::size_t row) {
    if (tensor.size() > 0 && tensor.data() != nullptr)
      seen_.emplace(tensor.data(), std::pair{tensor, row});
  }

 private:
  std::unordered_multimap<void*, std::pair<Tensor, std::size_t>> seen_;
};

void enlist(const ErrorLabel& label, Param& param, std::size_t row) {
  check_trainable(label, param.weight.view());
  param.row = row;
  param.interval = {0, param.weight.size()};
  if (!param.part) return;
  check_shard(label, param.weight.view(), *param.part);
  param.placement = Placement::kShard;
  param.interval = {param.part->start, param.part->stop};
}

}  // namespace

ParamTable::ParamTable(std::string_view call, std::vector<Group> groups) {
  Repeats repeats;
  std::vector<Param> others;
  std::vector<std::size_t> other_listings;
  for (Group& group : groups) {
    for (Parameter& given : group.parameters) {
      Param param{std::move(given), rules_.size()};
      const ErrorLabel label{call, "weight", &param.name};
      const bool seen = !param.handling.frozen;
      if (seen && !device_) device_ = param.weight.device();
      if (!seen) idle_device_ = param.weight.device();
      if (seen) check_device(label, param.weight.view(), device());
      const auto first = seen ? repeats.find(param.weight) : std::nullopt;
      if (!listings_.emplace(param.name, listed_.size()).second && !first)
        throw ValueError(cat(call, ": two different tensors are named ", quote(param.name)));
      if (first) param.row = *first;
      if (param.row != Param::kNoRow && param.handling.distinct) {
        throw ValueError(cat(call, ": weights ", quote(params_[param.row].name), " and ",
                             quote(param.name), " share memory but have gradients of their own, ",
                             "expected one Parameter used twice"));
      }
      const bool trained = seen && !first && !std::holds_alternative<Frozen>(group.rule);
      if (trained) enlist(label, param, params_.size());
      if (seen && !first) repeats.add(param.weight, param.row);
      if (seen && !trained) param.state.clear();
      if (!trained) other_listings.push_back(listed_.size());
      listed_.push_back(params_.size());
      (trained ? params_ : others).push_back(std::move(param));
    }
    rules_.push_back(std::move(group.rule));
  }
  rows_ = params_.size();
  for (std::size_t i = 0; i < others.size(); ++i) listed_[other_listings[i]] = rows_ + i;
  std::ranges::move(others, std::back_inserter(params_));
  check_apart(call);
}

void ParamTable::check_apart(std::string_view call) {
  for (const Param& param : trained()) {
    if (param.weight.size() > 0) occupied_.push_back({extent_of(param.weight.view()), param.row});
  }
  std::ranges::stable_sort(occupied_, {}, [](const Occupied& each) { return each.extent.begin; });
  for (std::size_t i = 1; i < occupied_.size(); ++i) {
    if (occupied_[i - 1].extent.overlaps(occupied_[i].extent)) {
      throw ValueError(cat(call, ": weights ", quote(params_[occupied_[i - 1].row].name), " and ",
                           quote(params_[occupied_[i].row].name),
                           " overlap in memory, expected separate tensors or the very same one"));
    }
  }
}

std::vector<std::string> ParamTable::names() const {
  std::vector<std::string> names(rows_);
  std::ranges::transform(trained(), names.begin(), &Param::name);
  return names;
}

Partition ParamTable::partition() const {
  Partition partition(rows_);
  std::ranges::transform(trained(), partition.begin(), &Param::bounds);
  return partition;
}

std::size_t ParamTable::listing_of(std::string_view call, const std::string& name) const {
  const auto found = listings_.find(name);
  if (found == listings_.end())
    throw ValueError(cat(call, ": no parameter is named ", quote(name)));
  return found->second;
}

Param& ParamTable::find(std::string_view call, const std::string& name) {
  Param& param = params_[listed_[listing_of(call, name)]];
  return param.row == Param::kNoRow ? param : params_[param.row];
}

std::vector<Group> ParamTable::groups() const {
  std::vector<Group> groups(rules_.size());
  for (std::size_t group = 0; group < groups.size(); ++group) groups[group].rule = rules_[group];
  for (const std::size_t index : listed_)
    groups[params_[index].group].parameters.push_back(params_[index]);
  return groups;
}

void ParamTable::place(Partition partition, int rank) {
  for (Param& param : trained()) {
    param.bounds = std::move(partition[param.row]);
    param.interval = interval_of(param.bounds, rank);
    param.placement = Placement::kZero;
  }
}

bool ParamTable::take_weights(const ParamTable& other) {
  if (listed_ != other.listed_ ||
      !std::ranges::equal(others(), other.others(), {}, &Param::row, &Param::row)) {
    return false;
  }
  for (std::size_t i = 0; i < params_.size(); ++i) params_[i].weight = other.params_[i].weight;
  occupied_ = other.occupied_;
  return true;
}

void ParamTable::match(std::string_view call, Gradients gradients,
                       std::vector<const TensorView*>& matched) const {
  if (gradients.size() != listings())
    throw ValueError(cat(call, ": got ", gradients.size(), " gradients, expected ", listings()));
  matched.assign(rows_, nullptr);
  for (std::size_t listing = 0; listing < gradients.size(); ++listing) {
    const std::optional<TensorView>& gradient = gradients[listing];
    if (!gradient) continue;
    const std::size_t row = listed(listing).row;
    if (row == Param::kNoRow) continue;
    const Param& param = params_[row];
    const ErrorLabel label{call, "gradient of", &param.name};
    check_operand(label, *gradient);
    check_device(label, *gradient, device());
    check_shape(label, *gradient, param.weight.shape());
    if (matched[row] == nullptr && (param.interval.size() > 0 || param.size() > 0))
      matched[row] = &*gradient;
  }
}

// The step would read such a gradient while it writes that weight. A weight may be its own
// gradient, since each element is read before it is written. Gaps may hold anything.
void ParamTable::check_apart_from(const std::vector<const TensorView*>& gradients) const {
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i] == nullptr || occupied_.empty()) continue;
    const TensorView& gradient = *gradients[i];
    const Extent extent = extent_of(gradient);
    const auto last =
        std::partition_point(occupied_.begin() + 1, occupied_.end(),
                             [&](const Occupied& each) { return each.extent.begin < extent.end; }) -
        1;
    if (last->extent.overlaps(extent) && is_dense(gradient) &&
        !same_tensor(gradient, params_[i].weight.view())) {
      throw ValueError(cat(ErrorLabel{"step", "gradient of", &params_[i].name},
                           " overlaps the weight ", quote(params_[last->row].name),
                           ", expected memory of its own"));
    }
  }
}

}  // namespace shardstep
