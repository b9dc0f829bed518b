// Muon.
#pragma once

#include "rules/rule.hpp"

namespace shardstep {

template <>
struct RuleTraits<Muon> {
  static constexpr const char* kName = "muon";
  static constexpr const char* kTitle = "Muon";
  static constexpr std::tuple kRates{
      Option<Muon, double>{"lr", &Muon::lr},
      Option<Muon, double>{"eps", &Muon::eps},
      Option<Muon, double>{"weight_decay", &Muon::weight_decay},
      Option<Muon, double>{"momentum", &Muon::momentum},
      Option<Muon, bool>{"nesterov", &Muon::nesterov},
      kCautiousDecay<Muon>,
      Unsupported{"maximize", "only AdamW has it"},
  };
  static constexpr std::tuple kStructure{
      Option<Muon, Schedule>{"ns_coefficients", &Muon::schedule},
      Choice<Muon, Muon::AdjustLr>{
          "adjust_lr_fn", &Muon::adjust_lr, {"original", "match_rms_adamw", "spectral_unclamped"}},
      Option<Muon, bool>{"transposed", &Muon::transposed},
      Choice<Muon, Muon::Matrices>{"matrices", &Muon::matrices, {"", "flatten", "batch"}},
      Option<Muon, Shape>{"split", &Muon::split},
      Option<Muon, std::optional<double>>{"normuon_beta", &Muon::normuon_beta},
      Choice<Muon, Muon::NeuronAxis>{"normuon_axis", &Muon::normuon_axis, {"outputs", "longer"}},
      kMoments<Muon>,
      kMasterBits<Muon>,
  };
  static constexpr bool kPacks = false;
  static constexpr std::array kSlots{
      StateSlot{"momentum_buffer"},
      StateSlot{"neuron_variance", "normuon_beta", kFloat32, StateSlot::Kind::kLines}};

  static RuleRow row(const Scope& scope, const Muon& rule, double lr_gain);
  static void check_structure(const Scope& scope, const Muon& rule);
  static Footprint footprint(const ErrorLabel& label, const Shape& shape, const Muon& rule);
  static std::unique_ptr<Updater> updater(std::size_t index, const Workload& workload,
                                          const Where& where);
  static void connect(const Workload& workload, const Where& where, void* two_per_rank);
  static void estimate(const Workload& workload, detail::CostEstimate& cost);
};

}  // namespace shardstep
