// A broadcast of many tensors in messages of bounded size. The messages depend on shapes and dtypes
// alone, so ranks may store their tensors with different strides.
#include <algorithm>

#include "base/checks.hpp"
#include "base/interval_copy.hpp"
#include "comm/handshake.hpp"
#include "comm/link.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

constexpr std::int64_t kLargestMessage = std::int64_t{256} << 20;
// Below the first, a tensor shares a message of at most the second.
constexpr std::int64_t kSmallTensor = 1 << 20;
constexpr std::int64_t kSharedMessage = 16 << 20;

}  // namespace

class Broadcast {
 public:
  // Checks the arguments and takes the memory.
  Broadcast(const Communicator& comm, const Communicator::Named& tensors, int root)
      : comm_(&comm),
        root_(root),
        limit_(std::min(comm.max_chunk_bytes().value_or(kLargestMessage), kLargestMessage)) {
    if (root < 0 || root >= comm.world_size()) {
      throw ValueError(cat("broadcast: root is ", root, ", expected 0 to ", comm.world_size() - 1));
    }
    const std::optional<std::int64_t> budget = comm.max_chunk_bytes();
    fields_ = {{"root", cat(root)}, {"max_chunk_bytes", budget ? cat(*budget) : "None"}};
    for (const auto& [name, tensor] : tensors) admit(name, tensor);
    messages_ = plan_messages(tensors, limit_);

    std::array<std::int64_t, 2> needed{};
    for (const Message& message : messages_) {
      std::int64_t& bytes = needed.at(message.device().is_cuda() ? 1 : 0);
      if (!message.direct()) bytes = std::max(bytes, message.bytes);
    }
    staging_[0] = cpu::backend().allocate(needed[0]);
    if (gpu_) staging_[1] = backend_for(*gpu_).allocate(needed[1]);
  }

  const Fields& fields() const { return fields_; }

  void run(Stream stream) const {
    const bool sends = comm_->rank() == root_;
    for (const Message& message : messages_) {
      void* staging = staging_.at(message.device().is_cuda() ? 1 : 0).get();
      if (sends && !message.direct()) copy_slices(message, staging, true, stream);
      const Flat payload{message.direct() ? message.slices.front().data() : staging, message.bytes,
                         kUInt8, message.device()};
      comm_->usable("broadcast", payload.device).broadcast(payload, root_, stream);
      comm_->count(message.bytes, sends && comm_->world_size() > 1 ? message.bytes : 0);
      if (!sends && !message.direct()) copy_slices(message, staging, false, stream);
    }
    if (gpu_) backend_for(*gpu_).synchronize(stream);
    comm_->check();
  }

 private:
  struct Slice {
    const TensorView* tensor;
    Interval elements;

    std::int64_t bytes() const { return elements.size() * tensor->dtype.bytes(); }
    void* data() const { return advance(tensor->data, elements.start * tensor->dtype.bytes()); }
  };

  struct Message {
    std::vector<Slice> slices;
    std::int64_t bytes = 0;

    Device device() const { return slices.front().tensor->device; }
    bool direct() const { return slices.size() == 1 && is_row_major(*slices.front().tensor); }
  };

  static std::vector<Message> plan_messages(const Communicator::Named& tensors,
                                            std::int64_t limit) {
    std::vector<Message> messages;
    std::optional<std::size_t> shared;
    for (const auto& [name, tensor] : tensors) {
      const Slice whole{&tensor, {0, tensor.size()}};
      if (whole.bytes() == 0) continue;
      if (whole.bytes() < std::min(limit, kSmallTensor)) {
        if (!shared || messages[*shared].device() != tensor.device ||
            messages[*shared].bytes + whole.bytes() > std::min(limit, kSharedMessage)) {
          shared = messages.size();
          messages.emplace_back();
        }
        messages[*shared].slices.push_back(whole);
        messages[*shared].bytes += whole.bytes();
        continue;
      }
      const std::int64_t most = limit / tensor.dtype.bytes();
      for (std::int64_t start = 0; start < tensor.size(); start += most) {
        const Slice slice{&tensor, {start, std::min(start + most, tensor.size())}};
        messages.push_back({{slice}, slice.bytes()});
      }
    }
    return messages;
  }

  static void copy_slices(const Message& message, void* staging, bool into_staging, Stream stream) {
    for (const Slice& slice : message.slices) {
      copy_flat(*slice.tensor, slice.elements, staging, into_staging, stream);
      staging = advance(staging, slice.bytes());
    }
  }

  void admit(const std::string& name, const TensorView& tensor) {
    const ErrorLabel label{"broadcast", "tensor", &name};
    check_memory(label, tensor);
    if (!comm_->transport().reaches(tensor.device)) check_device(label, tensor, comm_->device());
    if (tensor.device.is_cuda())
      check_device(label, tensor, gpu_.emplace(gpu_.value_or(tensor.device)));
    check_whole_bytes(label, tensor.dtype);
    if (tensor.dtype.bytes() > limit_) {
      throw ValueError(cat(label, " has elements of ", tensor.dtype.bytes(),
                           " bytes, but max_chunk_bytes is ", limit_));
    }
    if (comm_->rank() != root_ && (tensor.read_only || !is_injective(tensor))) {
      throw ValueError(cat(label, " is read-only or overlaps itself, expected writable memory"));
    }
    fields_.emplace_back("tensor " + quote(name),
                         cat(to_string(tensor.dtype), " of shape ", shape_text(tensor.shape),
                             tensor.device.is_cuda() ? " on cuda" : ""));
  }

  const Communicator* comm_;
  int root_;
  std::int64_t limit_;
  Fields fields_;
  std::vector<Message> messages_;
  std::optional<Device> gpu_;
  std::array<Buffer, 2> staging_;  // On the CPU and on the GPU.
};

void Communicator::broadcast(const Named& tensors, int root, Stream stream) const {
  const Handshake handshake(*this, "broadcast", stream);
  const Broadcast prepared = handshake.attempt([&] { return Broadcast(*this, tensors, root); });
  handshake.agree(prepared.fields());
  prepared.run(stream);
}

}  // namespace shardstep
