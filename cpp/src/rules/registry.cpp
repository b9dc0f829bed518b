#include "rules/registry.hpp"

#include <map>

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
std::string text_of(const std::optional<double>& value) { return value ? cat(*value) : "None"; }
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
    if constexpr (std::is_same_v<Kind, Option<Options, bool>> ||
                  std::is_same_v<Kind, Option<Options, std::optional<double>>>) {
      flag |= option.key == key && rule.*option.member;
    }
  });
  return flag;
}

std::vector<StateSlot> own_slots(const Rule& rule) {
  std::vector<StateSlot> slots;
  with_traits(rule, [&]<class Traits>(Traits, const auto& options) {
    static_assert(kMostMomentsOf<Traits> <= kMostMoments);
    static_assert(kFewestMomentsOf<Traits> <= BFloat16Moments::kMostArrays);
    for (const StateSlot& slot : Traits::kSlots) {
      if (slot.option == nullptr || flag_of(options, slot.option)) slots.push_back(slot);
    }
  });
  return slots;
}

template <class Traits>
void check_format(const Scope& scope, const auto& rule) {
  const int bits = rule.master_bits;
  if (bits != 32 && bits != 24 && bits != 16)
    throw ValueError(cat(scope, "master_bits is ", bits, ", expected 32, 24 or 16"));
  if (rule.moments > MomentFormat::kPacked)
    throw ValueError(cat(scope, "moments is not a MomentFormat"));
  if (rule.moments == MomentFormat::kPacked && !Traits::kPacks) {
    throw ValueError(cat(scope, R"(moments is "packed", which is for AdamW; )", Traits::kTitle,
                         R"( takes "float32" or "bfloat16")"));
  }
  for (const StateSlot& slot : Traits::kSlots) {
    if (!slot.narrows() || slot.option == nullptr) continue;
    if (rule.moments != MomentFormat::kFloat32 && flag_of(rule, slot.option))
      throw ValueError(cat(scope, slot.option, R"( needs moments="float32")"));
  }
}

// One launch for each format, or under offload for each piece.
class ElementwiseUpdater final : public Updater {
 public:
  using Items = std::map<StateFormat, std::vector<Interval>>;

  ElementwiseUpdater(std::size_t rule, const Items& items, const Where& where)
      : rule_(rule), backend_(&backend_for(where.device)) {
    for (const auto& [format, own] : items) {
      Rows& rows = formats_.emplace_back(format, ChunkList(*backend_, own, where.stream));
      for (std::int32_t row = 0; row < std::ssize(own); ++row)
        rows.reaches.push_back({row, own[row]});
    }
  }

  void run(const Tables& tables, Conveyor& conveyor, Stream stream) override {
    for (const Rows& rows : formats_) {
      const Pass pass{rows.chunks, rows.reaches, 0, rows.reaches.size(), Cargo::kBoth};
      conveyor.carry(pass, tables, stream, [&](const Load& load) {
        backend_->elementwise({rule_, rows.format, load.chunks, load.tables}, stream);
      });
    }
  }

 private:
  // Those in another format are empty.
  struct Rows {
    StateFormat format;
    ChunkList chunks;
    std::vector<Reach> reaches{};
  };

  std::size_t rule_;
  Backend* backend_;
  std::vector<Rows> formats_;
};

}  // namespace

std::unique_ptr<Updater> Elementwise::updater(std::size_t index, const Workload& workload,
                                              const Where& where) {
  ElementwiseUpdater::Items items;
  for (const Catalog::Entry& entry : workload.entries) {
    if (entry.row == Param::kNoRow || entry.rule.index() != index) continue;
    const Param& param = workload.own[entry.row];
    items[param.format].resize(workload.own.size());
    items[param.format][entry.row].stop = param.interval.size();
  }
  return std::make_unique<ElementwiseUpdater>(index, items, where);
}

StateFormat format_of(const Rule& rule, DType weight) {
  StateFormat format{.weight = scalar_of(weight).value_or(Scalar::kFloat32)};
  with_traits(rule, [&](auto, const auto& options) {
    format.moments = options.moments;
    if (weight == kBFloat16) format.master_bits = static_cast<std::uint8_t>(options.master_bits);
  });
  format.arrays = static_cast<std::uint8_t>(std::ranges::count(
      slots_in(format, own_slots(rule)), StateSlot::Kind::kMoment, &StateSlot::kind));
  return format;
}

std::vector<StateSlot> slots_of(const Rule& rule, DType weight) {
  return slots_in(format_of(rule, weight), own_slots(rule));
}

const std::vector<StateSlot>& all_slots() {
  static const std::vector<StateSlot> all = [] {
    std::vector<StateSlot> slots;
    each_rule([&](auto traits, std::size_t) {
      for (const StateSlot& slot : traits.kSlots) {
        const auto same = [&](const StateSlot& each) {
          return std::string_view(each.key) == slot.key;
        };
        if (std::ranges::none_of(slots, same)) slots.push_back(slot);
      }
    });
    slots.insert(slots.end(), kFormatSlots.begin(), kFormatSlots.end());
    return slots;
  }();
  return all;
}

void check_same_format(const Scope& scope, const Rule& before, const Rule& now) {
  with_traits(before, [&]<class Options>(auto, const Options& old) {
    const auto* own = std::get_if<Options>(&now);
    if (own == nullptr) return;
    each_option(std::tuple{kMoments<Options>, kMasterBits<Options>}, [&](const auto& option) {
      if (own->*option.member == old.*option.member) return;
      throw ValueError(cat(scope, option.key, " has changed from ", text_of(old, option), " to ",
                           text_of(*own, option), ", but it is fixed once there is state; ",
                           "make a new optimizer and load the state into it, which converts it"));
    });
  });
}

void check_structure(const Scope& scope, const Rule& rule) {
  with_traits(rule, [&]<class T>(T, const auto& options) {
    check_format<T>(scope, options);
    T::check_structure(scope, options);
  });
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
    row.lr = {own.lr};
    row.weight_decay = {own.weight_decay};
    if (own.cautious_decay) row.update.decays_from = 0;
  });
  return row;
}

bool has_rate(const Rule& rule, std::string_view key) {
  bool found = false;
  with_traits(rule, [&]<class T>(T, const auto&) {
    each_option(T::kRates, [&](const auto& option) { found |= option.key == key; });
  });
  return found;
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
