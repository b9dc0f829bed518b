// One rank's rows of a vocabulary, without the table, which torch may replace at any time. This
// serves VocabEmbedding and the Python package, and is not part of the lasting API.
#pragma once

#include <array>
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

// What both passes of the head and its loss are given.
struct HeadContext {
  static constexpr std::int64_t kSavedTotals = 5;
  static constexpr std::int64_t kSavedPerToken = 7;

  LossOptions options;
  // One axis of int32 that the forward pass writes: kSavedTotals, and kSavedPerToken for each.
  TensorView saved;
  // For the backward pass, what VocabRows::head returned. Without it, the host waits to read it.
  std::optional<std::int64_t> rows;
  // Called at most once, for so many bytes on the inputs' device that are aligned to 256.
  std::function<void*(std::int64_t)> scratch;
  Stream stream;
};

// `inputs` has this rank's rows of the weight and the bias.
struct HeadCall : HeadContext {
  HeadInputs inputs;
};

enum class HeadPart : std::uint8_t { kInput, kWeight, kBias };

// Asks the forward pass of a mean or a sum to prepare gradients, which finish_head_gradient scales.
struct HeadPreparation {
  std::array<std::optional<DType>, 3> wanted;  // The gradients' dtypes, by HeadPart.
  // Called once for each that is wanted, as `scratch` is. The memory must last until the gradient
  // is finished. It is at most four bytes an element, and with so many it may be a float32 gradient
  // itself.
  std::function<void*(HeadPart, std::int64_t)> memory;
};

struct PreparedGradient {
  HeadPart part;
  Flat memory;
  DType input_dtype;
};

// Without `grad_loss`, that is one. `gradient` is row-major.
void finish_head_gradient(const HeadContext& context, const PreparedGradient& prepared,
                          const std::optional<TensorView>& grad_loss, const TensorView& gradient);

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

  // Both are collective. The first waits for the target and returns the number of tokens that it
  // computed: the labelled ones, or all in a CUDA graph. If it prepares the gradients, the second
  // is not needed.
  std::int64_t head(const HeadCall& call, const HeadResults& results,
                    const HeadPreparation& preparation);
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
