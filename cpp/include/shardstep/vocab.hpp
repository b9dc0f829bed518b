// An embedding table whose rows are spread over ranks.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "shardstep/shard.hpp"

namespace shardstep {

namespace detail {
class VocabRows;
}

struct VocabOptions {
  // Without one, the shard must be the whole table.
  std::optional<Communicator> comm{};
  // An id that gets no gradient. A negative one counts from the end.
  std::optional<std::int64_t> padding_idx{};
};

// Every rank gives the same ids, int32 or int64 and of any shape. Work is queued on the stream, and
// memory must stay valid in stream order.
//
// An id outside the vocabulary is an IndexError. The CPU throws it at once. A GPU makes its row NaN
// and throws it later, alike on every rank: from `check`, or the second `forward` after it.
class VocabEmbedding {
 public:
  // Collective. `weight` is row-major and is used where it lies. The ranks' rows tile the
  // vocabulary.
  VocabEmbedding(Tensor weight, std::int64_t vocab_size, std::int64_t vocab_start,
                 const VocabOptions& options = {}, Stream stream = {});
  // Collective. Copies this rank's ceil(vocabulary / world size) rows, cut at the table's end.
  static VocabEmbedding from_full(const Tensor& full, const VocabOptions& options = {},
                                  Stream stream = {});

  // To train it, give both halves to a Parameter.
  const Shard& weight() const { return weight_; }
  std::int64_t vocab_start() const;
  std::int64_t vocab_end() const;

  // Collective. `out` is row-major, with the weight's dtype, and the ids' shape and then the width.
  void forward(const TensorView& ids, const TensorView& out, Stream stream = {});
  // Adds each id's rows of `grad_out` to its row of `into`, which has the weight's shape. The sums
  // are float32 and in a fixed order, and other rows are not touched.
  void backward(const TensorView& ids, const TensorView& grad_out, const TensorView& into,
                Stream stream = {});
  // Waits for the calls so far, and throws if one met a bad id.
  void check();

 private:
  Shard weight_;
  std::shared_ptr<detail::VocabRows> rows_;
};

}  // namespace shardstep
