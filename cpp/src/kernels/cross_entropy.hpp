// The cross entropy over sharded logits. Each rank summarises its columns of each token, the ranks
// gather the summaries, and all combine them in rank order.
#pragma once

#include <cstdint>

#include "kernels/logits.hpp"

namespace shardstep {

struct CrossEntropyArgs {
  Rows logits;
  Ids target;
  VocabRange range;
  std::int64_t ignore_index;
  float smoothing;
  int ranks;
  bool mean;
  LogitSums* own;  // One for each token.
  LogitSums* all;  // Every rank's. A token's first then becomes that of the whole vocabulary.
  float* losses;   // One for each token.
  float* reduced;  // Their sum or mean, if that is wanted.
  float* weight;   // Of a token in the result.
  Alarm alarm;

  SHARDSTEP_INLINE std::int64_t width() const { return range.stop - range.start; }
  SHARDSTEP_INLINE bool counts(std::int64_t token) const { return target[token] != ignore_index; }
};

SHARDSTEP_INLINE void conclude_token(const CrossEntropyArgs& args, std::int64_t token) {
  LogitSums whole = args.all[token];
  for (int rank = 1; rank < args.ranks; ++rank)
    whole.merge(args.all[rank * args.target.count + token]);
  if (!args.range.knows(args.target[token])) whole.exponentials = not_a_number();
  args.all[token] = whole;
  const double loss = whole.loss(args.smoothing, args.range.size);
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

  // The target's among this rank's columns, or -1.
  SHARDSTEP_INLINE std::int64_t column(std::int64_t token) const {
    const std::int64_t id = loss.target[token];
    return loss.range.owns(id) ? id - loss.range.start : -1;
  }

  SHARDSTEP_INLINE LogitSlope slope(std::int64_t token) const {
    if (!loss.counts(token)) return {};
    const float upstream = *grad_loss.row<const float>(token) * *loss.weight;
    const LogitSums whole = loss.all[token];
    return {.peak = whole.peak,
            .scale = upstream / whole.exponentials,
            .everywhere = upstream * loss.smoothing / static_cast<float>(loss.range.size),
            .at_target = upstream * (1 - loss.smoothing)};
  }
};

}  // namespace shardstep
