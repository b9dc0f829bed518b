#pragma once

#include <optional>

#include "shardstep/tensor.hpp"

namespace shardstep {

// Device memory that is kept from call to call, and passed from stream to stream.
class Kept {
 public:
  void* take(std::int64_t bytes, Device device, Stream stream) {
    if (!memory_ || memory_->size() < bytes || memory_->device() != device) {
      // It grows by half again, so that batches of rising sizes seldom wait for an allocation.
      const std::int64_t size = memory_ ? bytes + bytes / 2 : bytes;
      memory_.reset();
      // No result depends on the zeros. initcheck would report the padding of a row of logits, and
      // every read of what Hopper's tensor copies have stored.
      memory_ = Tensor::zeros({size}, kUInt8, device, stream);
    }
    memory_->order_before(stream);
    return memory_->data();
  }

  void used(Device device, Stream stream) const {
    if (memory_ && memory_->device() == device) memory_->record_write(stream);
  }

 private:
  std::optional<Tensor> memory_;
};

}  // namespace shardstep
