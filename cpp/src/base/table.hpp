// Arrays in device memory: fixed ones, and ones that follow a copy on the host.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/backend.hpp"
#include "base/layout.hpp"

namespace shardstep {

template <class Row>
constexpr std::int64_t bytes_of(std::size_t rows) {
  return static_cast<std::int64_t>(rows * sizeof(Row));
}

// read and write wait for the stream, so they belong in set-up and never in a step.
template <class Row>
class DeviceArray {
 public:
  DeviceArray(Backend& backend, std::size_t size)
      : backend_(&backend), size_(size), memory_(backend.allocate(bytes_of<Row>(size))) {}

  DeviceArray(Backend& backend, const std::vector<Row>& rows, Stream stream)
      : DeviceArray(backend, rows.size()) {
    write(rows, stream);
  }

  Row* data() const { return static_cast<Row*>(memory_.get()); }
  std::size_t size() const { return size_; }

  void write(const std::vector<Row>& rows, Stream stream) {
    backend_->transfer(data(), rows.data(), bytes_of<Row>(size_), stream);
    backend_->synchronize(stream);
  }

  std::vector<Row> read(Stream stream) const {
    std::vector<Row> rows(size_);
    backend_->transfer(rows.data(), data(), bytes_of<Row>(size_), stream);
    backend_->synchronize(stream);
    return rows;
  }

 private:
  Backend* backend_;
  std::size_t size_;
  Buffer memory_;
};

// Sends host data to the device without waiting, through shared memory that stays untouched until
// the stream has passed.
class Staging {
 public:
  Staging(Backend& backend, void* memory, Stream stream)
      : backend_(&backend), next_(memory), stream_(stream) {}

  void send(void* to, const void* from, std::int64_t bytes) {
    std::memcpy(next_, from, static_cast<std::size_t>(bytes));
    backend_->transfer(to, next_, bytes, stream_);
    next_ = advance(next_, bytes);
  }

 private:
  Backend* backend_;
  void* next_;
  Stream stream_;
};

// flush sends only the span of rows that changed.
template <class Row>
class Table {
 public:
  Table(Backend& backend, std::size_t size)
      : host_(size), device_(backend, size), dirty_end_(size) {}

  const Row* data() const { return device_.data(); }
  const Row& operator[](std::size_t index) const { return host_[index]; }
  // The most that one flush takes from a Staging.
  std::int64_t bytes() const { return bytes_of<Row>(host_.size()); }

  void set(std::size_t index, const Row& row) {
    if (host_[index] == row) return;
    host_[index] = row;
    dirty_begin_ = std::min(dirty_begin_, index);
    dirty_end_ = std::max(dirty_end_, index + 1);
  }

  void flush(Staging& staging) {
    if (dirty_begin_ >= dirty_end_) return;
    staging.send(device_.data() + dirty_begin_, &host_[dirty_begin_],
                 bytes_of<Row>(dirty_end_ - dirty_begin_));
    dirty_begin_ = host_.size();
    dirty_end_ = 0;
  }

 private:
  std::vector<Row> host_;
  DeviceArray<Row> device_;
  std::size_t dirty_begin_ = 0;
  std::size_t dirty_end_;
};

// A View with the axes that it points to, for a call that waits for its own work.
class OwnedView {
 public:
  OwnedView(const TensorView& tensor, Stream stream)
      : OwnedView(backend_for(tensor.device), tensor, stream) {}
  OwnedView(Backend& backend, const TensorView& tensor, Stream stream)
      : axes_(backend, axes_of(tensor), stream),
        view_(make_view(tensor, 0, axes_.data(), axes_.size())) {}

  const View& get() const { return view_; }

 private:
  DeviceArray<Axis> axes_;
  View view_;
};

}  // namespace shardstep
