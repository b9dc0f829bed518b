// The guard: one decision a step, to skip or to clip, over every gradient.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardstep/tensor.hpp"

namespace shardstep {

enum class NonFinite : std::uint8_t { kSkip, kError };

struct GuardOptions {
  std::optional<double> max_grad_norm{};  // 0 is no limit either.
  NonFinite nonfinite = NonFinite::kSkip;
  double loss_scale = 1.0;     // Gradients are divided by it.
  bool dynamic_scale = false;  // They are divided by the DynamicScale instead.
  // At least 3. A step is skipped if its norm exceeds mean + spike_sigmas * max(deviation,
  // mean / 20) of the last 128, once there are 64. That warns, but never throws.
  std::optional<double> spike_sigmas{};
  // Fills Report::update_norms and weight_norms. With a communicator it cannot change.
  bool track_norms = false;

  // The norm above which gradients are clipped.
  double limit() const {
    const double given = max_grad_norm.value_or(0);
    return given == 0 ? std::numeric_limits<double>::infinity() : given;
  }
};

// It halves on a non-finite step, though not below 1, and doubles after 2000 good steps in a row.
// Above 1 such a step is routine: it is skipped and counted, but neither warns nor throws.
struct DynamicScale {
  float scale = 65536;  // From 1 to 2^126.
  std::int32_t good_steps = 0;
};

// Why a step was skipped. The first that holds is given.
enum class Reason : std::uint8_t {
  kNone,
  kRequested,
  kMismatch,   // The ranks differ in a window's count, or in which whole weights have gradients.
  kEmpty,      // No gradient has an element.
  kNonFinite,  // A NaN or infinity, before or after unscaling.
  kOverflow,   // A clipped value whose square AdamW could not hold in float32.
  kSpike,      // See GuardOptions::spike_sigmas.
};

std::string to_string(Reason reason);

struct SkipCounts {
  std::int64_t total = 0;
  // Steps since the last one applied that were not kRequested, kEmpty or routine.
  std::int64_t bad_in_a_row = 0;
};

// What one step did. Reading waits for that step alone. A report stays right after later steps and
// after its optimizer is gone, and any thread may read it. That of a step which was captured in a
// CUDA graph shows the latest replay, and throws before the first.
class Report {
 public:
  class Outcome;
  using Norms = std::vector<std::pair<std::string, double>>;

  explicit Report(std::shared_ptr<Outcome> outcome) : outcome_(std::move(outcome)) {}

  void wait() const;
  bool skipped() const { return reason() != Reason::kNone; }
  Reason reason() const;
  // Unscaled and unclipped. Absent for the first three reasons; infinite for kNonFinite.
  std::optional<double> grad_norm() const;
  double clip() const;
  // The tensors that caused kNonFinite or kOverflow.
  std::vector<std::string> nonfinite_names() const;
  // Every trained tensor in listing order, with 0 for one that had no gradient. On several ranks
  // that is rank 0's order, followed by the names that each later rank adds.
  Norms grad_norms() const;
  // In that order and over all ranks: the change of each master weight, and its value afterwards.
  // Absent on a skip, and without GuardOptions::track_norms.
  std::optional<Norms> update_norms() const;
  std::optional<Norms> weight_norms() const;

 private:
  std::shared_ptr<Outcome> outcome_;
};

namespace detail {

// A report that shows these values, for Python's pickles. This is not part of the lasting API.
Report report_of(Reason reason, std::optional<double> grad_norm, double clip,
                 const std::vector<std::string>& nonfinite_names, const Report::Norms& grad_norms,
                 const std::optional<Report::Norms>& update_norms = {},
                 const std::optional<Report::Norms>& weight_norms = {});

}  // namespace detail

using NamedGradients = std::vector<std::pair<std::string, TensorView>>;

struct GradientStats {
  double norm = 0;     // Infinite if any value is not finite.
  double max_abs = 0;  // Likewise.
  std::vector<std::string> nonfinite_names{};
  std::int64_t elements = 0;
  std::int64_t tensors = 0;
};

// The guard's measurements without a step. Works on `stream`, and waits for it.
GradientStats gradient_stats(const NamedGradients& gradients, double loss_scale = 1.0,
                             Stream stream = {});

}  // namespace shardstep
