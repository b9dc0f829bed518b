// How CPU kernels reach tensors: in blocks that stay in the first-level cache, as contiguous
// float32. Contiguous float32 is used where it lies; the rest goes through a buffer.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/vectorised.hpp"
#include "cpu/threads.hpp"
#include "kernels/norms.hpp"
#include "kernels/rows.hpp"
#include "kernels/tables.hpp"

namespace shardstep::cpu {

inline constexpr int kBlockSize = 512;
using Block = std::array<float, kBlockSize>;

// Elements of an interval, at most a block of them.
struct Span {
  std::int64_t begin;
  int count;
};

inline Span block_at(std::int64_t begin, std::int64_t size) {
  return {begin, static_cast<int>(std::min<std::int64_t>(kBlockSize, size - begin))};
}

inline std::int64_t rows_per_task(std::int64_t width) { return 8 * kChunkSize / (width + 16) + 1; }

// One row as a View, with the axis that it points to.
class RowView {
 public:
  RowView(const Rows& rows, std::int64_t index, std::int64_t width)
      : data_(dispatch(rows.scalar, [&]<class T>(T) -> void* { return rows.row<T>(index); })),
        axis_{width, rows.step},
        scalar_(rows.scalar) {}

  View get() const { return {data_, axis_.stride == 1 ? nullptr : &axis_, 0, 1, scalar_}; }

 private:
  void* data_;
  Axis axis_;
  Scalar scalar_;
};

template <class Args>
void each_chunk(const Args& args, void (*kernel)(const Args&, std::int64_t)) {
  parallel_for(args.chunks.count, 8, [&](std::int64_t chunk) { kernel(args, chunk); });
}

template <class Body>
void each_block(const Chunk& chunk, Body body) {
  for (int done = 0; done < chunk.count; done += kBlockSize) {
    body(Span{chunk.begin + done, std::min(kBlockSize, chunk.count - done)});
  }
}

// Calls `body(i, element)` for the span's elements.
template <class T, class Body>
void each_element(const View& view, Span span, Body body) {
  T* __restrict data = static_cast<T*>(view.data);
  if (view.contiguous()) {
    for (int i = 0; i < span.count; ++i) body(i, data[span.begin + i]);
    return;
  }
  const Axis inner = view.axes[0];
  for (int i = 0; i < span.count;) {
    const std::int64_t left_in_row = inner.size - (view.first + span.begin + i) % inner.size;
    const int end = i + static_cast<int>(std::min<std::int64_t>(left_in_row, span.count - i));
    for (std::int64_t at = view.offset(span.begin + i); i < end; ++i, at += inner.stride) {
      body(i, data[at]);
    }
  }
}

inline bool usable_in_place(const View& view) {
  return view.contiguous() && view.scalar == Scalar::kFloat32;
}

// Also asks for a later block, since the hardware's prefetcher stops at every page boundary.
inline float* in_place(const View& view, Span span) {
  float* data = static_cast<float*>(view.data) + span.begin;
  for (int i = 0; i < span.count; i += 16) __builtin_prefetch(data + 2 * kBlockSize + i);
  return data;
}

inline const float* read(const View& view, Span span, Block& buffer) {
  if (usable_in_place(view)) return in_place(view, span);
  dispatch(view.scalar, [&]<class T>(T) {
    each_element<const T>(view, span, [&](int i, const T& value) { buffer[i] = widen(value); });
  });
  return buffer.data();
}

inline void write(const View& view, Span span, const float* values) {
  dispatch(view.scalar, [&]<class T>(T) {
    each_element<T>(view, span, [&](int i, T& element) { element = narrow<T>(values[i]); });
  });
}

using NoiseBlock = std::array<Noise, kBlockSize>;

// Fills `noise` for the span's elements, if the row rounds anything stochastically.
inline void draw(const TensorRow& row, std::uint64_t key, Span span, NoiseBlock& noise) {
  for (int i = 0; row.format.stochastic() && i < span.count;) {
    std::int64_t left = span.count - i;
    if (!row.indices.contiguous()) {
      const Axis inner = row.indices.axes[0];
      const std::int64_t in_row = inner.size - (row.indices.first + span.begin + i) % inner.size;
      left = inner.stride == 1 ? std::min(left, in_row) : 1;
    }
    std::int64_t index = row.origin + row.indices.offset(span.begin + i);
    for (const int end = i + static_cast<int>(left); i < end; ++i)
      noise[i] = Noise::at(key, index++);
  }
}

// Lets `body` change the span's master weights.
template <class Body>
void update_weights(const TensorRow& row, Span span, const NoiseBlock& noise, Body body) {
  Block masters{};
  const auto each_weight = [&](auto act) {
    dispatch_master(row.format, [&]<class Format>(Format format) {
      using W = typename Format::Weight;
      typename Format::Extra none{};
      // An int8 could otherwise be taken for any other memory, and the loop would not vectorise.
      auto* __restrict extra = static_cast<decltype(none)*>(row.extra);
      each_element<W>(row.weight, span, [&](int i, W& weight) {
        act(format, i, weight, Format::kHasExtra ? extra[span.begin + i] : none);
      });
    });
  };
  const bool direct = usable_in_place(row.weight);
  if (!direct) {
    each_weight([&](auto format, int i, auto& weight, auto& extra) {
      masters[i] = format.join(weight, extra);
    });
  }
  body(direct ? in_place(row.weight, span) : masters.data());
  if (direct) return;
  each_weight([&](auto format, int i, auto& weight, auto& extra) {
    format.split(masters[i], weight, extra, format.kStochastic ? noise[i] : Noise{});
  });
}

// A sum of squares in a fixed number of lanes, so that its order is that of no instruction set.
class Accumulator {
 public:
  void add(const float* values, int count, float factor) {
    const int whole = count - count % kLanes;
    for (int begin = 0; begin < whole; begin += kLanes) {
      // Kept as a loop, which vectorises across the lanes.
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) add_to(lane, values[begin + lane] * factor);
    }
    for (int i = whole; i < count; ++i) add_to(i - whole, values[i] * factor);
  }

  Magnitude total() const {
    Magnitude total{};
    for (int lane = 0; lane < kLanes; ++lane) total.merge({squares_[lane], float_of(peaks_[lane])});
    return total;
  }

 private:
  static constexpr int kLanes = 32;

  void add_to(int lane, float value) {
    squares_[lane] += double{value} * double{value};
    peaks_[lane] = std::max(peaks_[lane], bits_of(value) & kMagnitudeBits);
  }

  std::array<double, kLanes> squares_{};
  std::array<std::uint32_t, kLanes> peaks_{};
};

}  // namespace shardstep::cpu
