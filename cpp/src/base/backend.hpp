// The one interface between the device-neutral code and a device. Back ends only compute: their
// arguments have been checked. Work is queued on the given stream; the CPU does it at once.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "kernels/copy.hpp"
#include "kernels/cross_entropy.hpp"
#include "kernels/digest.hpp"
#include "kernels/guard.hpp"
#include "kernels/head.hpp"
#include "kernels/move.hpp"
#include "kernels/muon.hpp"
#include "kernels/neurons.hpp"
#include "kernels/norms.hpp"
#include "kernels/staged.hpp"
#include "shardstep/build_info.hpp"
#include "shardstep/communicator.hpp"
#include "shardstep/device.hpp"
#include "shardstep/dtype.hpp"

namespace shardstep {

// Aligned to 256 bytes. Freeing device memory waits for the device.
using Buffer = std::shared_ptr<void>;

// An object that stays where it was made.
struct NonCopyable {
  NonCopyable() = default;
  NonCopyable(const NonCopyable&) = delete;
  NonCopyable& operator=(const NonCopyable&) = delete;
  ~NonCopyable() = default;
};

// A point in a stream: the latest one recorded. Until it is recorded it counts as passed.
class Event : NonCopyable {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  // On a stream that is being captured: every replay of the graph will record it there.
  virtual void record_in_replays(Stream stream) = 0;
  // A graph cannot wait for work outside it, so for a capture the host may wait instead.
  virtual void order_before(Stream stream) = 0;
  virtual bool passed() = 0;
  virtual void wait() = 0;
};

// The same place in an allocation that lies `bytes` further on. Null stays null.
template <class T>
T* shifted(T* address, std::intptr_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return address ? reinterpret_cast<T*>(reinterpret_cast<std::intptr_t>(address) + bytes) : nullptr;
}

// d = alpha op(a) op(b) + beta c for each of `batch` contiguous row-major matrices of the back
// end's scratch_dtype, summed in float32. op(a) is m by k, and op(b) is k by n.
struct Product {
  struct Operand {
    const void* data;
    bool transposed = false;
    bool symmetric = false;  // It is the result of a symmetric product.
  };

  Operand a;
  Operand b;
  const void* c;  // Null when beta is zero.
  void* d;        // Overlaps no input.
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  std::int64_t batch;
  float alpha;
  float beta;
  bool symmetric;          // d is symmetric but for rounding, so one triangle may stand for both.
  bool backwards = false;  // A hint: the last matrices are the likeliest to be cached.

  void shift(std::intptr_t bytes) {
    a.data = shifted(a.data, bytes);
    b.data = shifted(b.data, bytes);
    c = shifted(c, bytes);
    d = shifted(d, bytes);
  }
};

// Completes contiguous n-by-n matrices of float16 whose bands of rows each end at the diagonal.
struct MirrorArgs {
  static constexpr int kTile = 64;

  void* matrices;
  std::int64_t n;  // A multiple of 8.
  std::int64_t batch;
  std::int64_t height;
};

// A product whose algorithm has been chosen.
class PlannedProduct : NonCopyable {
 public:
  virtual ~PlannedProduct() = default;
  virtual void run(Stream stream) = 0;
  // Its matrices and its workspace now lie `bytes` further on, and are aligned as they were.
  virtual void shift(std::intptr_t bytes) = 0;
  // Where it would keep the address of a factor on each matrix's result. Null if it takes none.
  virtual const float** factors() { return nullptr; }

  // Among products that all say so, the two calls below may be used.
  virtual bool links() const { return false; }
  // From now on a symmetric result may lack what only other readers need of its upper triangle.
  virtual void leave_unmirrored() {}
  // It may overlap the product in front of it on the stream, so neither may touch the other's d.
  virtual void run_beside(Stream stream) { run(stream); }
};

// d = op(a) op(b), plus d if `adds`, for one set of row-major matrices whose rows lie a pitch
// apart. The sums are float32.
struct Multiplication {
  struct Operand {
    const void* data;  // Aligned to 16 bytes, as is each row.
    std::int64_t pitch;
    bool transposed = false;
  };

  Operand a;
  Operand b;
  Scalar scalar;  // Of a and b. The CPU takes only float32.
  void* d;
  std::int64_t pitch;
  std::int64_t m;  // None of the three is zero.
  std::int64_t n;
  std::int64_t k;
  bool adds = false;
  bool tf32 = false;  // A GPU may round float32 operands for its tensor cores.

  // For a product that does not add: d's type, and a factor on the sums before they are rounded to
  // it. A GPU takes float32 or the operands' type. The factor is on the device, aligned to 16
  // bytes, with a zero kZeroAt floats behind it.
  static constexpr int kZeroAt = 4;
  Scalar result = Scalar::kFloat32;
  const float* factor = nullptr;
};

// The product of a block's tokens with its rows of the weight, which also makes the logits. It then
// summarises them, or if the block has slopes, stores their gradient.
struct FusedLogits {
  Multiplication::Operand input;
  Multiplication::Operand weight;
  std::int64_t width;
  LogitBlock block;
};

class Backend : NonCopyable {
 public:
  struct Traits {
    DType scratch_dtype;
    std::int64_t scratch_budget;   // Muon's matrices, in bytes, unless one alone needs more.
    std::int64_t workspace_bytes;  // What plan_product is to be given.
    std::int64_t logit_budget;     // A head's largest block, in bytes.
    std::int64_t staging_budget;   // What offloaded state passes through, in bytes.
  };

  virtual ~Backend() = default;
  virtual Traits traits() const = 0;

  virtual Buffer allocate(std::int64_t bytes) = 0;
  // Host memory that kernels can write, and that transfer reads without waiting.
  virtual Buffer allocate_shared(std::int64_t bytes) = 0;
  // Makes other host memory as quick to transfer to, while the result lives.
  virtual Buffer pin(void* /*data*/, std::int64_t /*bytes*/) { return {}; }
  // Lets kernels read and write other host memory at its own address, while the result lives.
  // Releasing that waits for the device.
  virtual Buffer reach(void* /*data*/, std::int64_t /*bytes*/) { return {}; }
  // Lets another allocator call the driver, which would otherwise break any capture of a graph.
  virtual Buffer apart_from_captures(const std::function<Buffer()>& allocate) { return allocate(); }
  virtual std::shared_ptr<Event> make_event() = 0;
  // The handle of a stream that waits for no other, and whose kernels go first.
  virtual std::shared_ptr<void> make_stream() { return {}; }
  virtual void synchronize(Stream stream) = 0;
  virtual bool capturing(Stream stream) = 0;

  virtual void clear(void* data, std::int64_t bytes, Stream stream) = 0;
  // Either side may be the host or another device of this kind.
  virtual void transfer(void* to, const void* from, std::int64_t bytes, Stream stream) = 0;
  virtual void copy(const CopyArgs& args, Stream stream) = 0;
  virtual void digest(const DigestArgs& args, Stream stream) = 0;

  virtual void move(const MoveArgs& args, Stream stream) = 0;
  virtual void retarget(const RetargetArgs& args, Stream stream) = 0;
  virtual void add_count(const CountArgs& args, Stream stream) = 0;

  virtual void measure(const MeasureArgs& args, Stream stream) = 0;
  virtual void fold(const FoldArgs& args, Stream stream) = 0;
  virtual void pack_stats(const PackStatsArgs& args, Stream stream) = 0;
  virtual void guard(const DecideArgs& args, Stream stream) = 0;
  virtual void elementwise(const ElementwiseArgs& args, Stream stream) = 0;
  virtual void weigh_idle(const WeighArgs& args, Stream stream) = 0;

  virtual void muon_momentum(const MuonArgs& args, Stream stream) = 0;
  virtual void muon_pack(const MuonArgs& args, Stream stream) = 0;
  // Only a back end whose products take factors needs it, or is to pack with the momentum.
  virtual void muon_repack(const RepackArgs& /*args*/, Stream /*stream*/) {}
  virtual void muon_apply(const MuonArgs& args, Stream stream) = 0;
  virtual void add_diagonal(const DiagonalArgs& args, Stream stream) = 0;
  virtual void normalise_neurons(const NeuronArgs& args, Stream stream) = 0;
  virtual void store_variances(const NeuronArgs& args, Stream stream) = 0;
  virtual std::unique_ptr<PlannedProduct> plan_product(const Product& product, void* workspace) = 0;
  virtual void mirror(const MirrorArgs& /*args*/, Stream /*stream*/) {}  // For a GPU's products.

  virtual void fingerprint(const FingerprintArgs& args, Stream stream) = 0;
  virtual void lookup(const LookupArgs& args, Stream stream) = 0;
  virtual std::int64_t vocab_scratch_bytes(std::int64_t tokens, std::int64_t width) = 0;
  virtual void vocab_gradient(const VocabGradientArgs& args, Stream stream) = 0;
  virtual void summarise_logits(const CrossEntropyArgs& args, Stream stream) = 0;
  virtual void cross_entropy(const CrossEntropyArgs& args, Stream stream) = 0;
  virtual void logit_gradient(const LogitGradientArgs& args, Stream stream) = 0;

  virtual void convert(const ConvertArgs& args, Stream stream) = 0;
  // `workspace` is bytes, aligned to 256.
  virtual void multiply(const Multiplication& product, const Flat& workspace, Stream stream) = 0;
  // Whether fused_logits takes operands of this type. It takes a weight of fewer than 2^23 rows.
  virtual bool fuses_logits(Scalar /*scalar*/) { return false; }
  virtual void fused_logits(const FusedLogits& /*args*/, Stream /*stream*/) {}
  virtual void narrow_logits(const NarrowArgs& /*args*/, Stream /*stream*/) {}  // Only a GPU does.
  virtual void summarise_block(const LogitBlock& block, Stream stream) = 0;
  virtual void differentiate_block(const LogitBlock& block, Stream stream) = 0;
  virtual void select_tokens(const SelectArgs& args, Stream stream) = 0;
  virtual void conclude_tokens(const ConcludeArgs& args, Stream stream) = 0;
  virtual void reduce_loss(const ReduceLossArgs& args, Stream stream) = 0;
  virtual void find_slopes(const SlopeArgs& args, Stream stream) = 0;
};

// Back ends live as long as the process, and any thread may use them.
Backend& backend_for(Device device);

namespace cpu {
Backend& backend();
void describe(BuildInfo& info);
}  // namespace cpu

// Defined in cuda/, or by no_cuda.cpp.
namespace cuda {
Backend& backend(int index);
int current_device();
int major_version();

struct NcclOptions {
  std::string unique_id;
  int rank;
  int world_size;
  Device device;
  double timeout;
};
std::shared_ptr<Transport> nccl_transport(const NcclOptions& options);
std::string nccl_unique_id();
int nccl_version();  // As NCCL codes it: 2.24.3 is 22403.

void push_range(const char* name);
void pop_range();

void describe(BuildInfo& info);
}  // namespace cuda

// Names the work that is queued while it lives, for a profiler that reads NVTX ranges.
class Phase : NonCopyable {
 public:
  explicit Phase(const char* name) { cuda::push_range(name); }
  ~Phase() { cuda::pop_range(); }
};

}  // namespace shardstep
