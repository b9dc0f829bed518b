// An output head together with its loss, which never holds all the logits.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "shardstep/tensor.hpp"

namespace shardstep {

enum class LossReduction : std::uint8_t { kNone, kMean, kSum };

// The logits are z = (input weight^T + bias) / temperature, and with a cap, cap * tanh(z / cap).
// A token's loss is their cross entropy plus z_loss * logsumexp(z)^2.
struct LossOptions {
  LossReduction reduction = LossReduction::kMean;
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  std::optional<double> softcap{};
  double z_loss = 0;
  double temperature = 1;
  bool allow_tf32 = false;  // Lets a GPU multiply float32 inputs on its tensor cores.
};

// All are on one device, and have any strides.
struct HeadInputs {
  TensorView input;   // The target's shape, and then the width.
  TensorView weight;  // Vocabulary by width. It has the input's dtype, or is float32.
  TensorView target;  // int32 or int64.
  std::optional<TensorView> bias{};
};

// The results, or the gradients that come in for them. Both are float32.
struct HeadResults {
  std::optional<TensorView> loss{};     // The target's shape under kNone, and otherwise no axes.
  std::optional<TensorView> entropy{};  // The target's shape.
};

// Those that are given are overwritten. Each is row-major, of any floating dtype.
struct HeadGradients {
  std::optional<TensorView> input{};
  std::optional<TensorView> weight{};
  std::optional<TensorView> bias{};
};

// Work is queued on the stream, and memory must stay valid in stream order. The object keeps its
// scratch from call to call. `forward` waits for the stream, to count the labelled tokens and
// compute no others. In a CUDA graph it computes them all, so give a graph an object of its own,
// after one call in which no token is ignored.
//
// A target outside the vocabulary is an IndexError. The CPU throws it at once. A GPU makes the loss
// and the gradients NaN, and throws it from `check`, or the second `forward` after it.
class LinearCrossEntropy {
 public:
  explicit LinearCrossEntropy(const LossOptions& options = {});
  LinearCrossEntropy(LinearCrossEntropy&&) noexcept;
  LinearCrossEntropy& operator=(LinearCrossEntropy&&) noexcept;
  ~LinearCrossEntropy();

  // Writes the loss, and the entropy if that is given. Both are row-major. A mean or a sum can also
  // give its own gradients, which takes three matrix products where `backward` would make it four.
  void forward(const HeadInputs& inputs, const HeadResults& results,
               const HeadGradients& gradients = {}, Stream stream = {});
  // For the inputs of the last `forward`. An incoming gradient that is missing counts as zero.
  void backward(const HeadInputs& inputs, const HeadResults& incoming,
                const HeadGradients& gradients, Stream stream = {});
  // Waits for the calls so far, and throws if one met a bad target.
  void check();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardstep
