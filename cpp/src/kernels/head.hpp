// The head with its loss. The tokens that have a label are selected first, and each gets a row.
// Logits exist a block of rows and columns at a time. A block is first summarised; once a row's
// summaries are complete, its slope turns logits into their gradient.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/logits.hpp"
#include "kernels/vocab.hpp"

namespace shardstep {

// What is kept of a row for the backward pass.
struct Softmax {
  float peak;
  float exponentials;
  float entropy;
  float loss;
};

struct HeadTotals {
  std::int32_t rows;
  float divisor;  // The labelled tokens under a mean, or else one.
  // The divisor if every token has a row, or else NaN. A CUDA graph cannot ask for `rows` and must
  // assume that, so its backward pass divides by this one.
  float divisor_of_all;
  float unit;  // One, or zero if no token is labelled.
  float zero;
};

// What the forward pass saves. Each array has an element for each of the call's tokens.
struct HeadSaved {
  static constexpr std::int32_t kBadId = -1;
  static constexpr std::int32_t kIgnoredId = -2;

  HeadTotals* totals;
  Softmax* softmax;     // By row.
  std::int32_t* ids;    // By row: its target.
  std::int32_t* order;  // By row: its token. Those without a row fill the end.
  std::int32_t* row;    // By token, and negative if it has none.
};

// What the kernels over rows share.
struct HeadTokens : HeadSaved {
  VocabRange range;
  float smoothing;
  float z_loss;

  SHARDSTEP_INLINE bool counts(std::int64_t at) const { return ids[at] != kIgnoredId; }
};

// Gives rows to the labelled tokens, in their order.
struct SelectArgs {
  HeadTokens tokens;
  Ids target;
  std::int64_t ignore_index;
  bool mean;
  bool all;          // Ignored tokens get rows too.
  float* losses;     // If wanted. Those of the tokens without a row are written here.
  float* entropies;  // Likewise.
  Alarm alarm;

  // `before` counts the labelled tokens in front of this one.
  SHARDSTEP_INLINE void place(std::int64_t token, std::int64_t id, std::int64_t before) const {
    const bool ignored = id == ignore_index;
    const bool dropped = ignored && !all;
    const std::int64_t at = all ? token : dropped ? target.count - 1 - (token - before) : before;
    tokens.order[at] = static_cast<std::int32_t>(token);
    tokens.row[token] = dropped ? -1 : static_cast<std::int32_t>(at);
    tokens.ids[at] = ignored                  ? HeadSaved::kIgnoredId
                     : tokens.range.knows(id) ? static_cast<std::int32_t>(id)
                                              : HeadSaved::kBadId;
    if (!dropped) return;
    tokens.softmax[at] = {};
    if (losses != nullptr) losses[token] = 0;
    if (entropies != nullptr) entropies[token] = 0;
  }

  SHARDSTEP_INLINE void conclude(std::int64_t labelled) const {
    const std::int64_t rows = all ? target.count : labelled;
    const float divisor = mean ? static_cast<float>(labelled) : 1;
    *tokens.totals = {static_cast<std::int32_t>(rows), divisor,
                      rows == target.count ? divisor : not_a_number(), labelled > 0 ? 1.0F : 0, 0};
  }
};

// Merges the ranks' sums for a run of rows, in rank order.
struct ConcludeArgs {
  HeadTokens tokens;
  std::int64_t first;
  std::int64_t count;
  const LogitSums* sums;  // `count` from each rank.
  int ranks;
  float* losses;     // By token, if wanted.
  float* entropies;  // Likewise.

  SHARDSTEP_INLINE void conclude(std::int64_t index) const {
    LogitSums whole = sums[index];
    for (int rank = 1; rank < ranks; ++rank) whole.merge(sums[rank * count + index]);
    const std::int64_t at = first + index;
    if (tokens.ids[at] == HeadSaved::kBadId) whole.exponentials = not_a_number();
    const double peak = whole.peak;
    const double log_sum = log(double{whole.exponentials});
    double loss = whole.loss(tokens.smoothing, tokens.range.size);
    if (tokens.z_loss > 0) loss += tokens.z_loss * (peak + log_sum) * (peak + log_sum);
    const double entropy = entropies != nullptr ? log_sum - whole.moment / whole.exponentials : 0;
    Softmax& result = tokens.softmax[at] = {};
    if (tokens.counts(at))
      result = {whole.peak, whole.exponentials, static_cast<float>(entropy),
                static_cast<float>(loss)};
    if (losses != nullptr) losses[tokens.order[at]] = result.loss;
    if (entropies != nullptr) entropies[tokens.order[at]] = result.entropy;
  }
};

struct ReduceLossArgs {
  HeadTokens tokens;
  std::int64_t rows;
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
  const float* divisor;
  Rows grad_loss;     // A float32 for each token, or no data for zeros.
  Rows grad_entropy;  // Likewise.
  float gain;
  LogitSlope* slopes;  // `count` of them.

  SHARDSTEP_INLINE float read(const Rows& incoming, std::int64_t at) const {
    return incoming.data != nullptr ? *incoming.row<const float>(tokens.order[at]) : 0;
  }
  SHARDSTEP_INLINE float by_loss(std::int64_t at) const { return read(grad_loss, at) / *divisor; }

  SHARDSTEP_INLINE float magnitude(std::int64_t at) const {
    if (!tokens.counts(at)) return 0;
    return fmaxf(fabsf(by_loss(at)), fabsf(read(grad_entropy, at)));
  }

  SHARDSTEP_INLINE void conclude_largest(float found) const { *largest = found > 0 ? found : 1; }

  SHARDSTEP_INLINE void find(std::int64_t index) const {
    const std::int64_t at = first + index;
    slopes[index] = {};
    if (!tokens.counts(at)) return;
    const Softmax softmax = tokens.softmax[at];
    const float of_loss = largest != nullptr ? by_loss(at) / *largest * gain : gain;
    const float of_entropy = largest != nullptr ? read(grad_entropy, at) / *largest * gain : 0;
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

// A block of logits.
struct LogitBlock {
  // A fused product summarises a token's logits in parts of this many.
  static constexpr int kPartColumns = 256;

  const std::int32_t* ids;  // Each row's target.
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
  // this memory, leaves the logits less their part's peak, in float16.
  void* rows;
  std::int64_t row_bytes;  // A multiple of 128.
  LogitSums* parts;
  // The logits' gradient takes the beginning of each of these rows. They may be `rows`, and after a
  // fused product they must be.
  void* gradient;
  std::int64_t gradient_row_bytes;
  Scalar scalar;

  LogitSums* sums;           // One for each row. A block after the first column adds to them.
  const LogitSlope* slopes;  // One for each row.

  SHARDSTEP_INLINE int parts_per_row() const { return (columns + kPartColumns - 1) / kPartColumns; }
  template <class T>
  SHARDSTEP_INLINE T* row(std::int64_t index) const {
    return reinterpret_cast<T*>(static_cast<char*>(rows) + index * row_bytes);
  }
  template <class T>
  SHARDSTEP_INLINE T* gradient_row(std::int64_t index) const {
    return reinterpret_cast<T*>(static_cast<char*>(gradient) + index * gradient_row_bytes);
  }
  // The column of that row's target, or a negative number.
  SHARDSTEP_INLINE int target_column(std::int64_t index) const {
    const std::int64_t id = ids[index];
    return id >= first_id && id < first_id + columns ? static_cast<int>(id - first_id) : -1;
  }
  SHARDSTEP_INLINE void record(std::int64_t index, LogitSums found) const {
    if (first_column > 0) found.merge(sums[index]);
    sums[index] = found;
  }
};

// A plain product has left some of a block's columns in float32, from the place on where a fused
// product would have left them. They are summarised, and narrowed to what that would have left.
// Of the parts only the peaks are written.
struct NarrowArgs {
  LogitBlock block;
  int first;  // It begins a part.
  int count;
};

}  // namespace shardstep
