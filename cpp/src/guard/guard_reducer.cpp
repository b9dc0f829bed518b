#include "guard/guard_reducer.hpp"

#include <algorithm>

namespace shardstep {
namespace {

// Norms are summed, and the rest is combined by its maximum.
std::array<std::pair<Interval, Reduction>, 2> messages_of(const ReducedStats& stats) {
  return {{{{0, stats.sums}, Reduction::kSum}, {{stats.sums, stats.size()}, Reduction::kMax}}};
}

int first_pair_of(int options) { return ReducedStats::kGuardPair + 1 + kGroupDrifts * options; }

// Counts the words, and fills in the part of each row that is the same on all ranks.
ReducedStats lay_out(const Catalog& catalog, std::vector<StatRow>& rows) {
  ReducedStats stats{.tensors = std::ssize(catalog.entries),
                     .pairs = first_pair_of(catalog.shared_options)};
  for (const Catalog::Entry& entry : catalog.entries) {
    const auto copies = static_cast<std::int32_t>(entry.tiling->copies());
    const bool whole = entry.tiling->regions.size() == 1 && copies > 1;
    std::int64_t& used = whole ? stats.extremes : stats.sums;
    rows.push_back({.squares_at = static_cast<std::int32_t>(used),
                    .copies = whole ? 0 : copies,
                    .options_at = entry.options >= 0 ? first_pair_of(entry.options) : -1,
                    .inverse_limit = entry.inverse_limit});
    used += whole ? 3 : copies;
  }
  return stats;
}

ReducedStats layout_of(const Catalog& catalog) {
  std::vector<StatRow> rows;
  return lay_out(catalog, rows);
}

std::vector<StatRow> rows_of(const ParamTable& params, const Catalog& catalog, int rank) {
  std::vector<StatRow> rows;
  lay_out(catalog, rows);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Catalog::Entry& entry = catalog.entries[i];
    if (entry.row == Param::kNoRow) continue;
    rows[i].row = static_cast<std::int32_t>(entry.row);
    rows[i].needs_all = params.trained()[entry.row].placement == Placement::kWhole;
    if (const auto place = entry.tiling->place_of(rank)) {
      rows[i].copy = static_cast<std::int32_t>(place->second);
      rows[i].holders = static_cast<std::int32_t>(entry.tiling->holders[place->first].size());
    }
  }
  return rows;
}

}  // namespace

Traffic GuardReducer::traffic(const Catalog& catalog, int world_size) {
  Traffic total;
  for (const auto& [words, reduction] : messages_of(layout_of(catalog)))
    total = total + Traffic::all_reduce(words.size() * kInt64.bytes(), world_size);
  return total;
}

GuardReducer::GuardReducer(const ParamTable& params, const Catalog& catalog, Communicator comm,
                           Stream stream)
    : device_(params.device()),
      backend_(&backend_for(device_)),
      comm_(std::move(comm)),
      groups_(catalog.shared_options, -1),
      rows_(*backend_, catalog.entries.size()),
      layout_(layout_of(catalog)),
      presence_(*backend_, params.trained().size()),
      told_(*backend_, layout_.told()),
      reduced_(*backend_, layout_.size()),
      endless_(*backend_, {{std::int64_t{1} << 62, 0}, {}}, stream) {
  rows_.write(rows_of(params, catalog, comm_.rank()), stream);
  layout_.data = reduced_.data();
  layout_.rows = rows_.data();
  for (const Catalog::Entry& entry : catalog.entries) {
    if (entry.row != Param::kNoRow && entry.options >= 0)
      groups_[entry.options] = static_cast<int>(params.trained()[entry.row].group);
  }
}

void GuardReducer::tell(int pair, std::initializer_list<double> values) {
  std::uint64_t digest = 0;
  for (const double value : values) {
    digest = (digest ^ cast_bits<std::uint64_t>(value + 0.0)) * 0x9E3779B97F4A7C15U;
    digest ^= digest >> 32U;
  }
  const auto word = static_cast<std::int64_t>(digest % ReducedStats::kMirror);
  const auto at = static_cast<std::size_t>(layout_.pair(pair) - layout_.data - layout_.told_at());
  told_.set(at, word);
  told_.set(at + 1, ReducedStats::kMirror - word);
}

ReducedStats GuardReducer::combine(const LocalStats& own, Staging& staging, Stream stream) {
  for (std::size_t i = 0; i < own.presence.size(); ++i) presence_.set(i, own.presence[i]);
  told_.set(0, std::ranges::count(own.presence, Presence::kOwn));
  told_.set(ReducedStats::kSkipWord, own.skip ? 1 : 0);
  const auto flag = [](bool value) { return value ? 1.0 : 0.0; };
  tell(ReducedStats::kGuardPair,
       {own.guard.limit(), own.guard.dynamic_scale ? 0 : own.guard.loss_scale,
        flag(own.guard.nonfinite == NonFinite::kError), own.guard.spike_sigmas.value_or(0)});
  for (int options = 0; options < std::ssize(groups_); ++options) {
    if (groups_[options] < 0) continue;
    const RuleRow& rule = own.tables.rule(groups_[options]);
    const auto pair = [&](Drift kind) { return first_pair_of(options) + static_cast<int>(kind); };
    tell(pair(Drift::kRate), {rule.lr.given});
    tell(pair(Drift::kDecay), {rule.weight_decay.given});
    tell(pair(Drift::kOther),
         {rule.update.first.complement, rule.update.second.complement, rule.update.eps,
          flag(rule.update.nesterov), flag(rule.maximize), flag(rule.update.decays_from == 0)});
  }
  presence_.flush(staging);
  told_.flush(staging);

  backend_->pack_stats({layout_, own.magnitudes, presence_.data(), told_.data(), own.count,
                        own.skip_if, own.history},
                       stream);
  for (const auto& [words, reduction] : messages_of(layout_)) {
    const DType dtype = reduction == Reduction::kSum ? kFloat64 : kInt64;
    comm_.all_reduce({layout_.data + words.start, words.size(), dtype, device_}, reduction, stream);
  }
  return layout_;
}

}  // namespace shardstep
