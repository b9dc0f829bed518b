#include "rules/registry.hpp"

#include "base/norms.hpp"
#include "base/phase.hpp"

namespace shardstep {
namespace {

// Calls `body(traits, options)`.
template <class Body>
auto with_traits(const Rule& rule, const Body& body) {
  return std::visit(
      [&]<class Options>(const Options& options) { return body(RuleTraits<Options>{}, options); },
      rule);
}

std::string text_of(const auto& value) { return cat(value); }
std::string text_of(const Shape& sizes) { return shape_text(sizes); }
std::string text_of(const Schedule& schedule) {
  std::string text;
  for (const auto& [a, b, c] : schedule) text += cat("(", a, ", ", b, ", ", c, ")");
  return text;
}

template <class Options, class Value>
std::string text_of(const Options& rule, const Option<Options, Value>& option) {
  return text_of(rule.*option.member);
}
template <class Options>
std::string text_of(const Options& rule, const OptionPair<Options>& option) {
  return cat("(", rule.*option.first, ", ", rule.*option.second, ")");
}
template <class Options, class Enum>
std::string text_of(const Options& rule, const Choice<Options, Enum>& option) {
  return cat("choice ", static_cast<int>(rule.*option.member));
}
std::string text_of(const auto& /*rule*/, const Unsupported& /*option*/) { return ""; }

void describe(Fields& fields, std::size_t group, const auto& rule, const auto& options) {
  each_option(options, [&](const auto& option) {
    fields.emplace_back(cat("group ", group, "'s ", option.key), text_of(rule, option));
  });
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
  std::vector<Interval> items;
  items.reserve(workload.items.size());
  for (const Workload::Item& item : workload.items)
    items.push_back({0, item.rule->index() == index ? item.interval.size() : 0});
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
  return with_traits(
      rule, [&]<class T>(T, const auto& options) { return T::footprint(label, shape, options); });
}

RuleRow row_of(const Scope& scope, const Rule& rule, double lr_gain) {
  return with_traits(
      rule, [&]<class T>(T, const auto& options) { return T::row(scope, options, lr_gain); });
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

void describe_structure(Fields& fields, std::size_t group, const Rule& rule) {
  with_traits(rule, [&]<class T>(T, const auto& options) {
    fields.emplace_back(cat("group ", group, "'s rule"), T::kTitle);
    describe(fields, group, options, T::kStructure);
  });
}

void describe_rates(Fields& fields, std::size_t group, const Rule& rule) {
  with_traits(
      rule, [&]<class T>(T, const auto& options) { describe(fields, group, options, T::kRates); });
}

Updaters::Updaters(const Workload& workload, const Where& where) {
  each_rule([&]<class T>(T, std::size_t index) {
    phases_.emplace_back(cat("shardstep: ", T::kTitle), T::updater(index, workload, where));
  });
}

void Updaters::prepare() {
  for (const auto& [name, updater] : phases_) updater->prepare();
}

void Updaters::run(const Tables& tables, Stream stream) {
  for (const auto& [name, updater] : phases_) {
    const Phase phase(name.c_str());
    updater->run(tables, stream);
  }
}

}  // namespace shardstep
