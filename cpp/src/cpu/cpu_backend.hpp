// The CPU back end. Its kernels are defined in the files named after them.
#pragma once

#include "base/backend.hpp"

namespace shardstep::cpu {

class CpuBackend : public Backend {
 public:
  Traits traits() const override;

  Buffer allocate(std::int64_t bytes) override;
  Buffer allocate_shared(std::int64_t bytes) override { return allocate(bytes); }
  std::shared_ptr<Event> make_event() override;
  void synchronize(Stream /*stream*/) override {}
  bool capturing(Stream /*stream*/) override { return false; }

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
  void muon_apply(const MuonArgs& args, Stream stream) override;
  void add_diagonal(const DiagonalArgs& args, Stream stream) override;
  void normalise_neurons(const NeuronArgs& args, Stream stream) override;
  void store_variances(const NeuronArgs& args, Stream stream) override;
  std::unique_ptr<PlannedProduct> plan_product(const Product& product, void* workspace) override;

  void fingerprint(const FingerprintArgs& args, Stream stream) override;
  void lookup(const LookupArgs& args, Stream stream) override;
  std::int64_t vocab_scratch_bytes(std::int64_t tokens, std::int64_t width) override;
  void vocab_gradient(const VocabGradientArgs& args, Stream stream) override;
  void summarise_logits(const CrossEntropyArgs& args, Stream stream) override;
  void cross_entropy(const CrossEntropyArgs& args, Stream stream) override;
  void logit_gradient(const LogitGradientArgs& args, Stream stream) override;

  void convert(const ConvertArgs& args, Stream stream) override;
  void multiply(const Multiplication& product, const Flat& workspace, Stream stream) override;
  void summarise_block(const LogitBlock& block, Stream stream) override;
  void differentiate_block(const LogitBlock& block, Stream stream) override;
  void select_tokens(const SelectArgs& args, Stream stream) override;
  void conclude_tokens(const ConcludeArgs& args, Stream stream) override;
  void reduce_loss(const ReduceLossArgs& args, Stream stream) override;
  void find_slopes(const SlopeArgs& args, Stream stream) override;
};

// Opens the BLAS if there is one.
std::string blas_path();

}  // namespace shardstep::cpu
