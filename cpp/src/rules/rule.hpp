// What an update rule states about itself, as a specialisation of RuleTraits:
//
//   kName, kTitle  its "algorithm" in Python and in checkpoints, and its name in messages
//   kRates         the options that may change from step to step, with kCautiousDecay
//   kStructure     the options whose change takes a new plan, with kMoments and kMasterBits
//   kSlots         its state in float32, besides a 16-bit weight's master
//   kPacks         whether its moments are a mean and a mean square, which can be packed
//   row            checks the options besides lr and weight_decay, and gives a step's coefficients
//   apply          for an element-wise rule, one element's new weight
//
// Any other rule replaces the functions that Elementwise has.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "base/checks.hpp"
#include "base/memory.hpp"
#include "kernels/guard.hpp"
#include "offload/conveyor.hpp"
#include "params/catalog.hpp"
#include "shardstep/forecast.hpp"

namespace shardstep {

template <class Options>
struct RuleTraits;

// Through an alias, because nvcc would put the declarator in parentheses that gcc warns of.
template <class Options, class Value>
using Member = Value Options::*;

// The kinds of option, each under torch's key.
template <class Options, class Value>
struct Option {
  const char* key;
  Member<Options, Value> member;
};

template <class Options>
struct OptionPair {
  const char* key;
  Member<Options, double> first;
  Member<Options, double> second;
};

template <class Options, class Enum>
struct Choice {
  const char* key;
  Member<Options, Enum> member;
  std::array<std::string_view, 3> names;  // By value. An empty one stands for None.
};

template <class Options>
inline constexpr Choice<Options, MomentFormat> kMoments{
    "moments", &Options::moments, {"float32", "bfloat16", "packed"}};

template <class Options>
inline constexpr Option<Options, int> kMasterBits{"master_bits", &Options::master_bits};

template <class Options>
inline constexpr Option<Options, bool> kCautiousDecay{"cautious_decay", &Options::cautious_decay};

// A flag of torch's that must stay false.
struct Unsupported {
  const char* key;
  const char* reason;
};

// What a rule makes of one tensor.
struct Footprint {
  double lr_gain = 0;      // The most that its shape multiplies lr by.
  double work = 0;         // Operations beyond those on each element.
  std::int64_t units = 1;  // How many equal pieces it falls into that can be stepped apart.
  Shape lines{};           // The shape of state that has a value for each line of its matrices.
};

// The trained tensors of all ranks, of which a rule steps those that are its own.
struct Workload {
  std::span<const Catalog::Entry> entries;
  std::span<const Param> own{};  // This rank's, by row.
};

struct Where {
  Device device;
  std::optional<Communicator> comm;
  Stream stream;  // For set-up.
  Memory memory{};
};

// Queues one rule's part of a step.
class Updater {
 public:
  virtual ~Updater() = default;
  // Does whatever can fail, so that it does so before the step has written anything.
  virtual void prepare(Stream /*stream*/) {}
  virtual void run(const Tables& tables, Conveyor& conveyor, Stream stream) = 0;
  // Gives back the memory that `prepare` has borrowed, whether or not the step has run.
  virtual void finish() {}
};

struct Elementwise {
  static constexpr bool kPacks = false;

  // Checks what does not change from step to step.
  static void check_structure(const Scope& /*scope*/, const auto& /*rule*/) {}
  // Checks that the rule can step a tensor of that shape.
  static Footprint footprint(const ErrorLabel& /*label*/, const Shape& /*shape*/,
                             const auto& /*rule*/) {
    return {};
  }
  // `index` is the rule's in Rule.
  static std::unique_ptr<Updater> updater(std::size_t index, const Workload& workload,
                                          const Where& where);
  // Collective. Sends a byte to each rank that the step will send pieces to, so that NCCL takes
  // the buffers of those connections before the state and the scratch fill the memory.
  static void connect(const Workload& /*workload*/, const Where& /*where*/,
                      void* /*two_per_rank*/) {}
  // Adds the work and the traffic of the rule's plan.
  static void estimate(const Workload& /*workload*/, detail::CostEstimate& /*cost*/) {}
};

template <class Traits>
inline constexpr int kMostMomentsOf = static_cast<int>(
    std::ranges::count(Traits::kSlots, StateSlot::Kind::kMoment, &StateSlot::kind));

// Moments that depend on an option come last.
template <class Traits>
inline constexpr int kFewestMomentsOf =
    kMostMomentsOf<Traits> -
    static_cast<int>(std::ranges::count_if(Traits::kSlots, [](const StateSlot& slot) {
      return slot.kind == StateSlot::Kind::kMoment && slot.option != nullptr;
    }));

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls `body` with the type that codes a rule's moments in a format, and their number of arrays.
template <class Traits, class Body>
void dispatch_arrays(StateFormat format, const Body& body) {
  dispatch_moments<Traits::kPacks>(format.moments, [&]<class Codec>(Codec codec) {
    constexpr int kFewest = std::min(kFewestMomentsOf<Traits>, Codec::kMostArrays);
    constexpr int kMost = std::min(kMostMomentsOf<Traits>, Codec::kMostArrays);
    static_assert(kMost <= kFewest + 1, "one moment at most may depend on an option");
    if constexpr (kMost > kFewest) {
      if (format.arrays == kMost) return body(codec, Constant<kMost>{});
    }
    body(codec, Constant<kFewest>{});
  });
}

}  // namespace shardstep
