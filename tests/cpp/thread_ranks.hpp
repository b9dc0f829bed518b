// Ranks as threads of this process, over a transport that copies through host memory.
#pragma once

#include <gtest/gtest.h>

#include <barrier>
#include <cstring>
#include <functional>
#include <mutex>
#include <numeric>
#include <thread>
#include <vector>

#include "shardstep/shardstep.hpp"

namespace shardstep {

class ThreadTransport final : public Transport {
 public:
  using Bytes = std::vector<char>;

  struct Board {
    explicit Board(int ranks) : posts(ranks), sizes(ranks), together(ranks) {}
    std::vector<Bytes> posts;
    std::vector<Shape> sizes;
    std::barrier<> together;
    std::mutex turn;  // On a GPU one rank runs at a time: racecheck cannot follow several threads.
  };

  // Its collective of number `failing` throws, counted from 1.
  ThreadTransport(Board& board, int rank, Device device, int failing)
      : board_(&board), rank_(rank), device_(device), failing_(failing) {}

  int rank() const override { return rank_; }
  int world_size() const override { return static_cast<int>(board_->posts.size()); }
  Device device() const override { return device_; }

  void all_reduce(const Flat& data, Reduction reduction, Stream /*stream*/) override {
    write(data, reduced(post(data), data.dtype, reduction).data());
  }
  void reduce_scatter(const Flat& full, const Flat& out, Stream /*stream*/) override {
    write(out, reduced(post(full), full.dtype, Reduction::kSum).data() + rank_ * out.bytes());
  }
  void all_gather(const Flat& local, const Flat& out, Stream /*stream*/) override {
    Bytes joined;
    for (const Bytes& each : post(local)) joined.insert(joined.end(), each.begin(), each.end());
    write(out, joined.data());
  }
  void broadcast(const Flat& data, int root, Stream /*stream*/) override {
    const Flat nothing{data.data, 0, data.dtype, data.device};
    write(data, post(rank_ == root ? data : nothing)[root].data());
  }
  void all_to_all(const Flat& send, std::span<const std::int64_t> sent, const Flat& receive,
                  std::span<const std::int64_t> received, Stream /*stream*/) override {
    board_->sizes[rank_].assign(sent.begin(), sent.end());
    const std::vector<Bytes> posts = post(send);
    Bytes joined;
    for (int peer = 0; peer < world_size(); ++peer) {
      const Shape& sizes = board_->sizes[peer];
      EXPECT_EQ(sizes[rank_], received[peer]);
      const auto begin = posts[peer].begin() + std::reduce(sizes.begin(), sizes.begin() + rank_);
      joined.insert(joined.end(), begin, begin + sizes[rank_]);
    }
    meet();
    write(receive, joined.data());
  }

 private:
  static Tensor bytes_at(void* data, std::int64_t bytes, Device device) {
    return Tensor({data, kUInt8, device, Shape{bytes}});
  }
  static void write(const Flat& flat, void* from) {
    bytes_at(flat.data, flat.bytes(), flat.device).copy_from(bytes_at(from, flat.bytes(), {}));
  }

  void meet() {
    if (device_.is_cuda()) board_->turn.unlock();
    board_->together.arrive_and_wait();
    if (device_.is_cuda()) board_->turn.lock();
  }

  std::vector<Bytes> post(const Flat& flat) {
    if (--failing_ == 0) throw CommunicationError("a rank is lost");
    Bytes& own = board_->posts[rank_] = Bytes(flat.bytes());
    bytes_at(own.data(), flat.bytes(), {})
        .copy_from(bytes_at(flat.data, flat.bytes(), flat.device));
    meet();
    std::vector<Bytes> all = board_->posts;
    meet();
    return all;
  }

  template <class T>
  static void combine(Bytes& total, const Bytes& other, Reduction reduction) {
    for (std::size_t at = 0; at < total.size(); at += sizeof(T)) {
      T a;
      T b;
      std::memcpy(&a, &total[at], sizeof a);
      std::memcpy(&b, &other[at], sizeof b);
      a = reduction == Reduction::kSum ? a + b : std::max(a, b);
      std::memcpy(&total[at], &a, sizeof a);
    }
  }

  static Bytes reduced(std::vector<Bytes> all, DType dtype, Reduction reduction) {
    const auto fold = dtype == kFloat32   ? combine<float>
                      : dtype == kFloat64 ? combine<double>
                                          : combine<std::int64_t>;
    for (std::size_t rank = 1; rank < all.size(); ++rank) fold(all.front(), all[rank], reduction);
    return all.front();
  }

  Board* board_;
  int rank_;
  Device device_;
  int failing_;
};

inline void on_ranks(int ranks, Device device, const std::function<void(const Communicator&)>& body,
                     int failing = 0) {
  ThreadTransport::Board board(ranks);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      std::unique_lock turn(board.turn, std::defer_lock);
      if (device.is_cuda()) turn.lock();
      body(Communicator(std::make_shared<ThreadTransport>(board, rank, device, failing)));
    });
  }
}

}  // namespace shardstep
