// One rank's rows of a vocabulary, without the table, which torch may replace at any time. This
// serves VocabEmbedding and the Python package, and is not part of the lasting API.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "shardstep/linear_cross_entropy.hpp"
#include "shardstep/vocab.hpp"

namespace shardstep {
class IdWatch;
class Kept;
struct Ids;
}  // namespace shardstep

namespace shardstep::detail {

// What a rank's table is like. It need not have memory yet.
struct VocabTable {
  Shape shape;
  DType dtype;
  Device device;
  std::int64_t vocab_size;
  std::int64_t vocab_start;
};

// Collective: all ranks throw unless the tables are alike and tile the vocabulary.
void agree_on_vocab(const VocabTable& table, const VocabOptions& options, Stream stream);
// Throws unless the tensor can be a shard of a table.
void check_vocab_shard(const TensorView& weight);
// A copy of this rank's rows of a whole table, and the first of them.
std::pair<Tensor, std::int64_t> own_rows(const Tensor& full,
                                         const std::optional<Communicator>& comm, Stream stream);

struct GradientOptions {
  bool fresh = false;   // `into` starts from zero, and must then be row-major.
  bool checked = true;  // Bad ids are reported. Without it, a forward has seen them.
  // At least scratch_bytes, aligned to 256. Without it, memory is kept from call to call.
  std::optional<Flat> scratch{};
};

using shardstep::LossReduction;

// `logits` has this rank's columns in its last axis, and `target` its other axes.
struct LossInputs {
  TensorView logits;
  TensorView target;
  std::int64_t ignore_index;
  LossReduction reduction;
  double label_smoothing;
  Flat saved;  // saved_floats, written by the loss and read by its gradient.
};

// The head and its loss, over this rank's rows of the weight and the bias.
struct HeadCall {
  static constexpr std::int64_t kSavedPerToken = 4;

  HeadInputs inputs;
  LossOptions options;
  // Float32 that the forward pass writes for the backward pass: kSavedPerToken, and one number.
  TensorView saved;
  TensorView divisor;
  // Called once, for so many bytes on the inputs' device that are aligned to 256.
  std::function<void*(std::int64_t)> scratch;
  Stream stream;
};

// Turns float32 sums that VocabRows::head left into the gradient. Without `grad_loss` it is one.
void scale_head_sums(const LossOptions& options, const TensorView& divisor,
                     const std::optional<TensorView>& grad_loss, const TensorView& sums,
                     const TensorView& gradient, Stream stream);

class VocabRows {
 public:
  // With `compares`, one more small all-reduce in each call makes ids that differ between ranks
  // bad.
  VocabRows(const VocabTable& table, const VocabOptions& options, bool compares = false);
  ~VocabRows();

  std::int64_t start() const { return start_; }
  std::int64_t stop() const { return stop_; }

  // As VocabEmbedding's calls, for a table of any strides.
  void forward(const TensorView& weight, const TensorView& ids, const TensorView& out,
               Stream stream);
  void backward(const TensorView& ids, const TensorView& grad_out, const TensorView& into,
                const GradientOptions& options, Stream stream);
  std::int64_t scratch_bytes(std::int64_t tokens) const;
  void check();

  // Collective. `loss` is float32 and row-major: a scalar, or shaped like the target.
  void cross_entropy(const LossInputs& inputs, const TensorView& loss, Stream stream);
  // `gradient` is row-major, aligned to 16 bytes, and otherwise like the logits.
  void cross_entropy_backward(const LossInputs& inputs, const TensorView& grad_loss,
                              const TensorView& gradient, Stream stream) const;
  std::int64_t saved_floats(std::int64_t tokens) const;

  // Both are collective. The first also fills those of the `sums` that are given, for
  // scale_head_sums, and then the second is not needed.
  void head(const HeadCall& call, const HeadResults& results, const HeadGradients& sums);
  void head_backward(const HeadCall& call, const HeadResults& incoming,
                     const HeadGradients& gradients) const;

 private:
  // Collective, if it compares. The ids may then be read until the next call.
  void compare(Ids& ids, Stream stream);

  Device device_;
  std::int64_t vocab_size_;
  std::int64_t start_;
  std::int64_t stop_;
  std::int64_t width_;
  std::int64_t padding_;              // Negative if there is none.
  std::optional<Communicator> comm_;  // Only with several ranks.
  std::unique_ptr<IdWatch> watch_;
  std::optional<Tensor> fingerprints_;  // If it compares.
  std::unique_ptr<Kept> scratch_;
};

}  // namespace shardstep::detail
