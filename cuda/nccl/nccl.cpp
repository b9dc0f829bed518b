// The transport over NCCL.
#include "base/text.hpp"
#include "nccl/watchdog.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda {
namespace {

ncclDataType_t type_of(DType dtype) {
  for (const auto& [ours, theirs] : {std::pair{kFloat32, ncclFloat32},
                                     {kBFloat16, ncclBfloat16},
                                     {kFloat16, ncclFloat16},
                                     {kFloat64, ncclFloat64},
                                     {kInt64, ncclInt64},
                                     {kInt32, ncclInt32},
                                     {kInt8, ncclInt8}}) {
    if (dtype == ours) return theirs;
  }
  return ncclUint8;
}

// NCCL's kernels would fault, which ends the CUDA context.
void check_aligned(const char* call, const Flat& flat) {
  if (reinterpret_cast<std::intptr_t>(flat.data) % flat.dtype.bytes() != 0)
    throw ValueError(cat(call, ": a tensor is not aligned to its elements"));
}

// NCCL defines one overlap: the part lies at this rank's place in the whole.
void check_overlap(const char* call, const Flat& whole, const Flat& part, int rank) {
  const std::intptr_t at =
      reinterpret_cast<std::intptr_t>(part.data) - reinterpret_cast<std::intptr_t>(whole.data);
  if (at <= -part.bytes() || at >= whole.bytes() || at == rank * part.bytes()) return;
  throw ValueError(cat(call, ": the tensors overlap, expected the smaller to lie apart or to be ",
                       "part ", rank, " of the larger"));
}

class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(const NcclOptions& options) : options_(options), comm_(options) {}

  int rank() const override { return options_.rank; }
  int world_size() const override { return options_.world_size; }
  Device device() const override { return options_.device; }
  void check() const override { comm_.check(); }
  void close() override { comm_.close(); }

  void all_reduce(const Flat& data, Reduction reduction, Stream stream) override {
    check_aligned("all_reduce", data);
    const ncclRedOp_t op = reduction == Reduction::kSum   ? ncclSum
                           : reduction == Reduction::kMax ? ncclMax
                                                          : ncclMin;
    comm_.submit("all_reduce", stream, [&](ncclComm_t comm, cudaStream_t on) {
      return nccl_->AllReduce(data.data, data.data, data.count, type_of(data.dtype), op, comm, on);
    });
  }

  void reduce_scatter(const Flat& full, const Flat& out, Stream stream) override {
    for (const Flat& each : {full, out}) check_aligned("reduce_scatter", each);
    check_overlap("reduce_scatter", full, out, rank());
    comm_.submit("reduce_scatter", stream, [&](ncclComm_t comm, cudaStream_t on) {
      return nccl_->ReduceScatter(full.data, out.data, out.count, type_of(out.dtype), ncclSum, comm,
                                  on);
    });
  }

  void all_gather(const Flat& local, const Flat& out, Stream stream) override {
    check_overlap("all_gather", out, local, rank());
    comm_.submit("all_gather", stream, [&](ncclComm_t comm, cudaStream_t on) {
      return nccl_->AllGather(local.data, out.data, local.count, ncclUint8, comm, on);
    });
  }

  void broadcast(const Flat& data, int root, Stream stream) override {
    comm_.submit("broadcast", stream, [&](ncclComm_t comm, cudaStream_t on) {
      return nccl_->Broadcast(data.data, data.data, data.count, ncclUint8, root, comm, on);
    });
  }

  void all_to_all(const Flat& send, std::span<const std::int64_t> sent, const Flat& receive,
                  std::span<const std::int64_t> received, Stream stream) override {
    comm_.submit("all_to_all", stream, [&](ncclComm_t comm, cudaStream_t on) {
      auto* out = static_cast<char*>(send.data);
      auto* in = static_cast<char*>(receive.data);
      // An error inside a group is returned by its end.
      nccl_->GroupStart();
      for (int peer = 0; peer < world_size(); out += sent[peer], in += received[peer], ++peer) {
        if (sent[peer] > 0) nccl_->Send(out, sent[peer], ncclUint8, peer, comm, on);
        if (received[peer] > 0) nccl_->Recv(in, received[peer], ncclUint8, peer, comm, on);
      }
      return nccl_->GroupEnd();
    });
  }

 private:
  const Nccl* nccl_ = &Nccl::get();
  NcclOptions options_;
  WatchedComm comm_;
};

}  // namespace

std::shared_ptr<Transport> nccl_transport(const NcclOptions& options) {
  return std::make_shared<NcclTransport>(options);
}

std::string nccl_unique_id() {
  ncclUniqueId id;
  if (const ncclResult_t result = Nccl::get().GetUniqueId(&id); result != ncclSuccess) {
    throw CommunicationError(cat("nccl_unique_id: ", Nccl::get().GetErrorString(result)));
  }
  return {id.internal, sizeof id.internal};
}

int nccl_version() {
  int version = 0;
  Nccl::get().GetVersion(&version);
  return version;
}

Library Nccl::open() {
  const std::string remedy =
      cat("several GPUs need NCCL 2.21 or a later 2.x; install shardstep's extra [cu",
          CUDART_VERSION / 1000, "]");
  Library opened("nccl", {"libnccl.so.2"}, remedy);
  int version = 0;
  opened.get<decltype(ncclGetVersion)>("ncclGetVersion")(&version);
  if (version < NCCL_VERSION(2, 21, 0) || version >= NCCL_VERSION(3, 0, 0)) {
    throw Error(cat(quote(opened.path_of("ncclGetVersion")), " has the version code ", version,
                    ": ", remedy));
  }
  return opened;
}

std::string nccl_path() { return Nccl::get().library.path_of("ncclAllReduce"); }

}  // namespace shardstep::cuda
