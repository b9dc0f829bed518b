// The cross entropy over sharded logits. Each rank summarises its columns of each token, the ranks
// gather the summaries, and all combine them in rank order.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/decay.hpp"
#include "kernels/vocab.hpp"

namespace shardstep {

struct alignas(16) Summary {
  float peak = kLowestPeak;
  float exponentials = 0;  // Of the logits less the peak.
  float total = 0;         // Of the logits.
  float target = 0;        // Its logit, on the rank that has it.

  SHARDSTEP_INLINE void merge(const Summary& other) {
    const float higher = fmaxf(peak, other.peak);
    exponentials =
        exponentials * expf(peak - higher) + other.exponentials * expf(other.peak - higher);
    peak = higher;
    total += other.total;
    target += other.target;
  }
};

struct CrossEntropyArgs {
  Rows logits;
  Ids target;
  VocabRange range;
  std::int64_t ignore_index;
  float smoothing;
  int ranks;
  bool mean;
  Summary* own;    // One for each token.
  Summary* all;    // Every rank's. A token's first then becomes that of the whole vocabulary.
  float* losses;   // One for each token.
  float* reduced;  // Their sum or mean, if that is wanted.
  float* weight;   // Of a token in the result.
  Alarm alarm;

  SHARDSTEP_INLINE std::int64_t width() const { return range.stop - range.start; }
  SHARDSTEP_INLINE bool counts(std::int64_t token) const { return target[token] != ignore_index; }
};

SHARDSTEP_INLINE void conclude_token(const CrossEntropyArgs& args, std::int64_t token) {
  Summary whole = args.all[token];
  for (int rank = 1; rank < args.ranks; ++rank)
    whole.merge(args.all[rank * args.target.count + token]);
  if (!args.range.knows(args.target[token])) whole.exponentials = not_a_number();
  args.all[token] = whole;
  const double peak = whole.peak;
  const double smoothing = args.smoothing;
  double loss = log(double{whole.exponentials}) + (1 - smoothing) * (peak - whole.target);
  if (smoothing > 0)
    loss += smoothing * (peak - whole.total / static_cast<double>(args.range.size));
  args.losses[token] = args.counts(token) ? static_cast<float>(loss) : 0;
}

SHARDSTEP_INLINE void conclude_loss(const CrossEntropyArgs& args, double sum, double count) {
  *args.weight = args.mean ? static_cast<float>(1 / count) : 1;
  if (args.reduced != nullptr) *args.reduced = static_cast<float>(args.mean ? sum / count : sum);
}

struct LogitGradientArgs {
  CrossEntropyArgs loss;
  Rows grad_loss;  // A float32 for each token.
  void* gradient;
};

// A token's gradient is exp(logit - peak) * scale - everywhere, less `at_target` in that column.
struct Slope {
  float peak;
  float scale;
  float everywhere;
  float at_target;
  std::int64_t column;

  // For a token that counts.
  SHARDSTEP_INLINE static Slope of(const LogitGradientArgs& args, std::int64_t token) {
    const CrossEntropyArgs& loss = args.loss;
    const std::int64_t id = loss.target[token];
    const float upstream = *args.grad_loss.row<const float>(token) * *loss.weight;
    const Summary whole = loss.all[token];
    return {whole.peak, upstream / whole.exponentials,
            upstream * loss.smoothing / static_cast<float>(loss.range.size),
            upstream * (1 - loss.smoothing), loss.range.owns(id) ? id - loss.range.start : -1};
  }
};

}  // namespace shardstep
