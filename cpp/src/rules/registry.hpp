// Every rule, and all that the rest of the library may ask of one.
#pragma once

#include "comm/handshake.hpp"
#include "comm/packing.hpp"
#include "rules/adamw.hpp"
#include "rules/muon/rule.hpp"

namespace shardstep {

// Calls `body(traits, index)` for each rule but Frozen.
template <std::size_t kIndex = 1, class Body>
void each_rule(const Body& body) {
  body(RuleTraits<std::variant_alternative_t<kIndex, Rule>>{}, kIndex);
  if constexpr (kIndex + 1 < std::variant_size_v<Rule>) each_rule<kIndex + 1>(body);
}

// Calls `body(traits)` for the element-wise rule of that index.
template <class Body>
void with_elementwise(std::size_t wanted, const Body& body) {
  each_rule([&]<class Traits>(Traits traits, std::size_t index) {
    if constexpr (std::is_base_of_v<Elementwise, Traits>) {
      if (index == wanted) body(traits);
    }
  });
}

template <class Options, class Body>
void each_option(const Options& options, const Body& body) {
  std::apply([&](const auto&... option) { (body(option), ...); }, options);
}

StateFormat format_of(const Rule& rule, DType weight);
std::vector<StateSlot> slots_of(const Rule& rule, DType weight);
// Every slot of every rule and format, each once.
const std::vector<StateSlot>& all_slots();
// Refuses a rule that is the one before with other `moments` or `master_bits`.
void check_same_format(const Scope& scope, const Rule& before, const Rule& now);
// These three check what they read.
void check_structure(const Scope& scope, const Rule& rule);
Footprint footprint_of(const ErrorLabel& label, const Shape& shape, const Rule& rule);
RuleRow row_of(const Scope& scope, const Rule& rule, double lr_gain);

bool has_rate(const Rule& rule, std::string_view key);  // Among its kRates.
bool same_structure(const Rule& a, const Rule& b);
// Adds a group's structure, or else its rates, to what the ranks compare.
void describe(Fields& fields, std::size_t group, const Rule& rule, bool structure);
// For a rank that has no parameter under the rule, and must still plan for it.
void pack_structure(Packer& pack, const Rule& rule);
Rule unpack_structure(Unpacker& unpack);

}  // namespace shardstep
