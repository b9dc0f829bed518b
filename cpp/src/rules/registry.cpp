#include "rules/registry.hpp"

#include "base/norms.hpp"

namespace shardstep {
namespace {

// Calls `body(traits, options)`, unless the rule is Frozen.
void with_traits(const Rule& rule, const auto& body) {
  each_rule([&]<class Options>(RuleTraits<Options> traits, std::size_t) {
    if (const auto* options = std::get_if<Options>(&rule)) body(traits, *options);
  });
}

std::string text_of(const auto& value) { return cat(value); }
std::string text_of(const Shape& sizes) { return shape_text(sizes); }
std::string text_of(const Schedule& schedule) {
  std::string text;
  for (const auto& [a, b, c] : schedule) text += cat("(", a, ", ", b, ", ", c, ")");
  return text;
}

std::string text_of(const auto& rule, const auto& option) {
  if constexpr (requires { option.names; }) {
    return quote(option.names.at(static_cast<std::size_t>(rule.*option.member)));
  } else if constexpr (requires { option.member; }) {
    return text_of(rule.*option.member);
  } else if constexpr (requires { option.first; }) {
    return cat("(", rule.*option.first, ", ", rule.*option.second, ")");
  }
  return "";
}

template <class Options>
bool flag_of(const Options& rule, std::string_view key) {
  bool flag = false;
  each_option(RuleTraits<Options>::kStructure, [&]<class Kind>(const Kind& option) {
    if constexpr (std::is_same_v<Kind, Option<Options, bool>>)
      flag |= option.key == key && rule.*option.member;
  });
  return flag;
}

class ElementwiseUpdater final : public Updater {
 public:
  ElementwiseUpdater(std::size_t rule, const std::vector<Interval>& items, const Where& where)
      : rule_(rule),
        backend_(&backend_for(where.device)),
        chunks_(*backend_, items, where.stream) {}

  void run(const Tables& tables, Stream stream) override {
    backend_->elementwise({rule_, chunks_.all(), tables}, stream);
  }

 private:
  std::size_t rule_;
  Backend* backend_;
  ChunkList chunks_;
};

}  // namespace

std::unique_ptr<Updater> Elementwise::updater(std::size_t index, const Workload& workload,
                                              const Where& where) {
  std::vector<Interval> items(workload.own_sizes.size());
  for (const Catalog::Entry& entry : workload.entries) {
    if (entry.row != Param::kNoRow && entry.rule.index() == index)
      items[entry.row].stop = workload.own_sizes[entry.row];
  }
  return std::make_unique<ElementwiseUpdater>(index, items, where);
}

std::vector<StateSlot> slots_of(const Rule& rule, DType weight) {
  std::vector<StateSlot> slots;
  with_traits(rule, [&]<class Traits>(Traits, const auto& options) {
    static_assert(kMostMomentsOf<Traits> <= kMostMoments);
    for (const StateSlot& slot : Traits::kSlots) {
      if (slot.option == nullptr || flag_of(options, slot.option)) slots.push_back(slot);
    }
  });
  for (const auto& [dtype, slot] : kMasterSlots) {
    if (dtype == weight) slots.push_back(slot);
  }
  return slots;
}

void check_structure(const Scope& scope, const Rule& rule) {
  with_traits(rule, [&]<class T>(T, const auto& options) { T::check_structure(scope, options); });
}

Footprint footprint_of(const ErrorLabel& label, const Shape& shape, const Rule& rule) {
  Footprint found;
  with_traits(rule, [&]<class T>(T, const auto& own) { found = T::footprint(label, shape, own); });
  return found;
}

RuleRow row_of(const Scope& scope, const Rule& rule, double lr_gain) {
  RuleRow row;
  with_traits(rule, [&]<class T>(T, const auto& own) {
    check_amount(scope, "lr", own.lr);
    check_amount(scope, "weight_decay", own.weight_decay);
    check_amount(scope, "lr * weight_decay", own.lr * own.weight_decay);
    row = T::row(scope, own, lr_gain);
    row.lr = own.lr;
    row.weight_decay = own.weight_decay;
  });
  return row;
}

bool same_structure(const Rule& a, const Rule& b) {
  if (a.index() != b.index()) return false;
  bool same = true;
  with_traits(a, [&]<class T, class Options>(T, const Options& own) {
    each_option(T::kStructure, [&](const auto& option) {
      same &= own.*option.member == std::get<Options>(b).*option.member;
    });
  });
  return same;
}

void describe(Fields& fields, std::size_t group, const Rule& rule, bool structure) {
  const std::string prefix = cat("group ", group, "'s ");
  if (structure) fields.emplace_back(prefix + "rule", "none");
  with_traits(rule, [&]<class T>(T, const auto& own) {
    const auto add = [&](const auto& option) {
      fields.emplace_back(prefix + option.key, text_of(own, option));
    };
    if (structure) fields.back().second = T::kTitle;
    structure ? each_option(T::kStructure, add) : each_option(T::kRates, add);
  });
}

void pack_structure(Packer& pack, const Rule& rule) {
  pack(rule.index());
  with_traits(rule, [&]<class T>(T, const auto& own) {
    each_option(T::kStructure, [&](const auto& option) { pack(own.*option.member); });
  });
}

Rule unpack_structure(Unpacker& unpack) {
  std::size_t wanted = 0;
  unpack(wanted);
  Rule rule;
  each_rule([&]<class Options>(RuleTraits<Options> traits, std::size_t index) {
    if (index != wanted) return;
    Options& own = rule.emplace<Options>();
    each_option(traits.kStructure, [&](const auto& option) { unpack(own.*option.member); });
  });
  return rule;
}

}  // namespace shardstep
