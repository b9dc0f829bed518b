// Collectives over a fixed set of ranks. Every rank makes the same calls in the same order, one at
// a time. Work is queued on the given stream, and memory must stay valid in stream order.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardstep/tensor.hpp"

namespace shardstep {

// Contiguous elements. Owns nothing.
struct Flat {
  void* data = nullptr;
  std::int64_t count = 0;
  DType dtype = kUInt8;
  Device device{};

  std::int64_t bytes() const { return count * dtype.bytes(); }
};

enum class Reduction : std::uint8_t { kSum, kMax, kMin };

// What moves the bytes. Its arguments have been checked; a failure is a CommunicationError.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int world_size() const = 0;
  virtual Device device() const = 0;
  virtual bool reaches(Device other) const { return other == device(); }

  virtual void all_reduce(const Flat& data, Reduction reduction, Stream stream) = 0;
  virtual void reduce_scatter(const Flat& full, const Flat& out, Stream stream) = 0;
  // These three carry bytes. In all_to_all each peer's part follows that of the rank before it.
  virtual void all_gather(const Flat& local, const Flat& out, Stream stream) = 0;
  virtual void broadcast(const Flat& data, int root, Stream stream) = 0;
  virtual void all_to_all(const Flat& send, std::span<const std::int64_t> sent, const Flat& receive,
                          std::span<const std::int64_t> received, Stream stream) = 0;

  // Throws if queued work has failed. Any thread may ask.
  virtual void check() const {}
  virtual void close() {}
};

// A handle: copies share the transport and the statistics.
class Communicator {
 public:
  // Payload only. A reduction counts what a ring would send, and a broadcast counts on its root.
  struct Stats {
    std::int64_t calls = 0;
    std::int64_t bytes_sent = 0;
    std::int64_t max_message_bytes = 0;
  };
  using Named = std::vector<std::pair<std::string, TensorView>>;

  explicit Communicator(std::shared_ptr<Transport> transport);

  int rank() const { return transport().rank(); }
  int world_size() const { return transport().world_size(); }
  Device device() const { return transport().device(); }
  Stats stats() const;

  // The same ranks, with no broadcast message above this size. It has statistics of its own, which
  // also count towards this one's.
  Communicator bounded(std::int64_t max_chunk_bytes) const;
  std::optional<std::int64_t> max_chunk_bytes() const;

  void all_reduce(const Flat& data, Reduction reduction = Reduction::kSum,
                  Stream stream = {}) const;
  void reduce_scatter(const Flat& full, const Flat& out, Stream stream = {}) const;
  void all_gather(const Flat& local, const Flat& out, Stream stream = {}) const;
  // Sizes are in bytes, one for each rank.
  void all_to_all(const Flat& send, std::span<const std::int64_t> sent, const Flat& receive,
                  std::span<const std::int64_t> received, Stream stream = {}) const;
  // Copies the root's bits into every rank's tensors, of any dtype and strides, and waits for it.
  // The ranks first compare their arguments, and all throw if any differ.
  void broadcast(const Named& tensors, int root = 0, Stream stream = {}) const;

  // In place of a call that compares arguments: makes the other ranks' throw with `problem`.
  void refuse(std::string_view problem, Stream stream = {}) const;

  // Throws unless tensors on `device` can be sent.
  void check_reach(std::string_view call, Device device) const { usable(call, device); }
  // Throws a CommunicationError if queued work has failed.
  void check() const { transport().check(); }
  // Waits for queued work. Later calls throw, through any handle.
  void close() const;

 private:
  friend class Handshake;
  friend class Broadcast;
  struct Link;
  struct Level;

  Transport& transport() const;
  // The transport, if it is open and reaches `device`.
  Transport& usable(std::string_view call, Device device) const;
  void count(std::int64_t message_bytes, std::int64_t bytes_sent) const;

  std::shared_ptr<Level> level_;
};

// A row-major tensor as a collective's argument. `what` names it in an error.
Flat flat_of(std::string_view what, const TensorView& tensor, bool written);

// 128 bytes, made by one rank and handed to all.
std::string nccl_unique_id();
// Collective. Work that is not done `timeout` seconds after it was queued aborts the communicator,
// which frees its streams.
Communicator nccl_communicator(const std::string& unique_id, int rank, int world_size,
                               Device device, double timeout = 600);

}  // namespace shardstep
