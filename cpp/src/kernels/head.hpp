// The head with its loss. Logits exist a block of tokens and columns at a time. A block is first
// summarised; once a token's summaries are complete, its slope turns logits into their gradient.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/logits.hpp"
#include "kernels/vocab.hpp"

namespace shardstep {

// What is kept of a token for the backward pass.
struct Softmax {
  float peak;
  float exponentials;
  float entropy;
  float loss;
};

// What the kernels over tokens share. Arrays have an element for each of the call's tokens.
struct HeadTokens {
  Ids target;
  VocabRange range;
  std::int64_t ignore_index;
  float smoothing;
  float z_loss;
  bool mean;
  Softmax* softmax;
  float* divisor;  // One number: the tokens that count under a mean, or else one.

  SHARDSTEP_INLINE bool counts(std::int64_t token) const { return target[token] != ignore_index; }
};

struct CountTargetsArgs {
  HeadTokens tokens;
  Alarm alarm;
};

// Merges the ranks' sums for a run of tokens, in rank order.
struct ConcludeArgs {
  HeadTokens tokens;
  std::int64_t first;
  std::int64_t count;
  const LogitSums* sums;  // `count` from each rank.
  int ranks;
  float* losses;     // If wanted.
  float* entropies;  // If wanted.

  SHARDSTEP_INLINE void conclude(std::int64_t index) const {
    LogitSums whole = sums[index];
    for (int rank = 1; rank < ranks; ++rank) whole.merge(sums[rank * count + index]);
    const std::int64_t token = first + index;
    if (!tokens.range.knows(tokens.target[token])) whole.exponentials = not_a_number();
    const double peak = whole.peak;
    const double log_sum = log(double{whole.exponentials});
    double loss = whole.loss(tokens.smoothing, tokens.range.size);
    if (tokens.z_loss > 0) loss += tokens.z_loss * (peak + log_sum) * (peak + log_sum);
    const double entropy = entropies != nullptr ? log_sum - whole.moment / whole.exponentials : 0;
    Softmax& result = tokens.softmax[token] = {};
    if (tokens.counts(token))
      result = {whole.peak, whole.exponentials, static_cast<float>(entropy),
                static_cast<float>(loss)};
    if (losses != nullptr) losses[token] = result.loss;
    if (entropies != nullptr) entropies[token] = result.entropy;
  }
};

struct ReduceLossArgs {
  HeadTokens tokens;
  float* loss;
};

// The logits' gradient is narrowed for the products, so it is held in a unit that suits float16
// whatever the loss scale: the largest incoming gradient, divided by `gain`.
struct SlopeArgs {
  HeadTokens tokens;
  std::int64_t first;
  std::int64_t count;
  // Without `largest`, every loss has a gradient of one, and the results are scaled afterwards.
  float* largest;
  Rows grad_loss;     // A float32 for each token, or no data for zeros.
  Rows grad_entropy;  // Likewise.
  float gain;
  LogitSlope* slopes;  // `count` of them.

  SHARDSTEP_INLINE static float read(const Rows& rows, std::int64_t token) {
    return rows.data != nullptr ? *rows.row<const float>(token) : 0;
  }
  SHARDSTEP_INLINE float by_loss(std::int64_t token) const {
    return read(grad_loss, token) / *tokens.divisor;
  }

  SHARDSTEP_INLINE float magnitude(std::int64_t token) const {
    if (!tokens.counts(token)) return 0;
    return fmaxf(fabsf(by_loss(token)), fabsf(read(grad_entropy, token)));
  }

  SHARDSTEP_INLINE void conclude_largest(float found) const { *largest = found > 0 ? found : 1; }

  SHARDSTEP_INLINE void find(std::int64_t index) const {
    const std::int64_t token = first + index;
    slopes[index] = {};
    if (!tokens.counts(token)) return;
    const Softmax softmax = tokens.softmax[token];
    const float of_loss = largest != nullptr ? by_loss(token) / *largest * gain : gain;
    const float of_entropy = largest != nullptr ? read(grad_entropy, token) / *largest * gain : 0;
    const float log_sum = logf(softmax.exponentials);
    const float pull = 1 + 2 * tokens.z_loss * (softmax.peak + log_sum);
    slopes[index] = {
        softmax.peak,
        (of_loss * pull - of_entropy * (softmax.entropy - log_sum)) / softmax.exponentials,
        of_entropy / softmax.exponentials,
        of_loss * tokens.smoothing / static_cast<float>(tokens.range.size),
        of_loss * (1 - tokens.smoothing)};
  }
};

// A block of logits, with a row for each token.
struct LogitBlock {
  // A fused product summarises a token's logits in parts of this many.
  static constexpr int kPartColumns = 256;

  Ids target;
  std::int64_t first_token;
  std::int64_t first_column;  // Among this rank's.
  std::int64_t first_id;      // That column's, in the whole vocabulary.
  int tokens;
  int columns;
  const float* bias;  // If there is one: from the first column, padded with zeros to whole parts.
  LogitMap map;
  bool with_moment;
  bool with_total;

  // A plain product leaves its float32 results here, and there are no parts. A fused one, if given
  // this memory, leaves the logits less their part's peak, in float16. The gradient, of type
  // `scalar`, then takes the beginning of each row.
  void* rows;
  std::int64_t row_bytes;  // A multiple of 128.
  Scalar scalar;
  LogitSums* parts;

  LogitSums* sums;           // One for each row. A block after the first column adds to them.
  const LogitSlope* slopes;  // One for each row.

  SHARDSTEP_INLINE int parts_per_row() const { return (columns + kPartColumns - 1) / kPartColumns; }
  template <class T>
  SHARDSTEP_INLINE T* row(std::int64_t index) const {
    return reinterpret_cast<T*>(static_cast<char*>(rows) + index * row_bytes);
  }
  // The column of that row's target, or a negative number.
  SHARDSTEP_INLINE int target_column(std::int64_t index) const {
    const std::int64_t id = target[first_token + index];
    return id >= first_id && id < first_id + columns ? static_cast<int>(id - first_id) : -1;
  }
  SHARDSTEP_INLINE void record(std::int64_t index, LogitSums found) const {
    if (first_column > 0) found.merge(sums[index]);
    sums[index] = found;
  }
};

}  // namespace shardstep
