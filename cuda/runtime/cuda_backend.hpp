// The CUDA back end, one for each device. Its kernels are defined in the files named after them.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "base/backend.hpp"
#include "base/library.hpp"

namespace shardstep::cuda {

// Throws unless `status` is success. `doing` completes "CUDA failed while ...".
void check(cudaError_t status, std::string_view doing);

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// Makes a device current, and afterwards puts back the thread's context, even if it had none.
// Meanwhile the thread may allocate and wait, which would otherwise break any capture of a graph.
class DeviceScope : NonCopyable {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();

 private:
  void* previous_ = nullptr;
  bool switched_ = false;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : index_(index) {}

  Traits traits() const override;

  Buffer allocate(std::int64_t bytes) override;
  Buffer allocate_shared(std::int64_t bytes) override;
  Buffer pin(void* data, std::int64_t bytes) override;
  Buffer reach(void* data, std::int64_t bytes) override;
  Buffer apart_from_captures(const std::function<Buffer()>& allocate) override;
  std::shared_ptr<Event> make_event() override;
  std::shared_ptr<void> make_stream() override;
  void synchronize(Stream stream) override;
  bool capturing(Stream stream) override;

  void clear(void* data, std::int64_t bytes, Stream stream) override;
  void transfer(void* to, const void* from, std::int64_t bytes, Stream stream) override;
  void copy(const CopyArgs& args, Stream stream) override;
  void digest(const DigestArgs& args, Stream stream) override;

  void move(const MoveArgs& args, Stream stream) override;
  void retarget(const RetargetArgs& args, Stream stream) override;
  void add_count(const CountArgs& args, Stream stream) override;

  void measure(const MeasureArgs& args, Stream stream) override;
  void fold(const FoldArgs& args, Stream stream) override;
  void pack_stats(const PackStatsArgs& args, Stream stream) override;
  void guard(const DecideArgs& args, Stream stream) override;
  void elementwise(const ElementwiseArgs& args, Stream stream) override;
  void weigh_idle(const WeighArgs& args, Stream stream) override;

  void muon_momentum(const MuonArgs& args, Stream stream) override;
  void muon_pack(const MuonArgs& args, Stream stream) override;
  void muon_repack(const RepackArgs& args, Stream stream) override;
  void muon_apply(const MuonArgs& args, Stream stream) override;
  void add_diagonal(const DiagonalArgs& args, Stream stream) override;
  void normalise_neurons(const NeuronArgs& args, Stream stream) override;
  void store_variances(const NeuronArgs& args, Stream stream) override;
  std::unique_ptr<PlannedProduct> plan_product(const Product& product, void* workspace) override;
  void mirror(const MirrorArgs& args, Stream stream) override;

  void fingerprint(const FingerprintArgs& args, Stream stream) override;
  void lookup(const LookupArgs& args, Stream stream) override;
  std::int64_t vocab_scratch_bytes(std::int64_t tokens, std::int64_t width) override;
  void vocab_gradient(const VocabGradientArgs& args, Stream stream) override;
  void summarise_logits(const CrossEntropyArgs& args, Stream stream) override;
  void cross_entropy(const CrossEntropyArgs& args, Stream stream) override;
  void logit_gradient(const LogitGradientArgs& args, Stream stream) override;

  void convert(const ConvertArgs& args, Stream stream) override;
  void multiply(const Multiplication& product, const Flat& workspace, Stream stream) override;
  bool fuses_logits(Scalar scalar) override;
  void fused_logits(const FusedLogits& args, Stream stream) override;
  void narrow_logits(const NarrowArgs& args, Stream stream) override;
  void summarise_block(const LogitBlock& block, Stream stream) override;
  void differentiate_block(const LogitBlock& block, Stream stream) override;
  void select_tokens(const SelectArgs& args, Stream stream) override;
  void conclude_tokens(const ConcludeArgs& args, Stream stream) override;
  void reduce_loss(const ReduceLossArgs& args, Stream stream) override;
  void find_slopes(const SlopeArgs& args, Stream stream) override;

 private:
  // Runs `blocks` blocks of kThreads threads, if there are any.
  template <class Args>
  void launch(void (*kernel)(Args), std::int64_t blocks, Args args, Stream stream) const {
    launch_erased(reinterpret_cast<const void*>(kernel), blocks, &args, stream);
  }
  void launch_erased(const void* kernel, std::int64_t blocks, void* args, Stream stream) const;

  int index_;
};

inline constexpr int kThreads = 256;

const Library& driver();

// With a `height` below m, a symmetric product is computed in bands of so many rows, up to the
// diagonal. It is then a multiple of MirrorArgs::kTile.
std::unique_ptr<PlannedProduct> plan_with_blas(int index, const Product& product,
                                               std::int64_t height, const Flat& workspace);
void multiply_with_blas(int index, const Multiplication& product, const Flat& workspace,
                        Stream stream);

// These open the library, or throw.
std::string blas_path();
std::string nccl_path();

}  // namespace shardstep::cuda
