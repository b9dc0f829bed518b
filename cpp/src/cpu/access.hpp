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
  T* data = static_cast<T*>(view.data);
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

// For `count` logical indices in a row.
inline void draw_run(std::uint64_t key, std::int64_t index, std::int64_t count, Noise* noise) {
  const std::int64_t head = std::min(-index & 3, count);
  const auto quads = static_cast<std::uint32_t>((count - head) / 4);
  const auto first = static_cast<std::uint32_t>((index + head) / 4);
  for (std::int64_t i = 0; i < head; ++i) noise[i] = Noise::at(key, index + i);
  Noise* lanes = noise + head;
  for (std::uint32_t quad = 0; quad < quads; ++quad, lanes += 4) {
    Noise own = Noise::of_quad(key, first + quad);
    for (int lane = 0; lane < 4; ++lane, own = own.next()) lanes[lane].state = own.state;
  }
  for (std::int64_t i = lanes - noise; i < count; ++i) noise[i] = Noise::at(key, index + i);
}

// Fills `noise` for the span's elements, if the row rounds anything stochastically.
inline void draw(const TensorRow& row, std::uint64_t key, Span span, NoiseBlock& noise) {
  for (int i = 0; row.format.stochastic() && i < span.count;) {
    std::int64_t left = span.count - i;
    if (!row.indices.contiguous()) {
      const Axis inner = row.indices.axes[0];
      const std::int64_t in_row = inner.size - (row.indices.first + span.begin + i) % inner.size;
      left = inner.stride == 1 ? std::min(left, in_row) : 1;
    }
    draw_run(key, row.origin + row.indices.offset(span.begin + i), left, &noise[i]);
    i += static_cast<int>(left);
  }
}

// Calls `body(i, weight, extra)` for the span's elements. The lambdas copy what they use, since a
// store of an int8 could change any other memory, and the loop would not vectorise.
template <class Format, class Body>
void each_weight(const TensorRow& row, Span span, Body body) {
  using Weight = typename Format::Weight;
  using Extra = typename Format::Extra;
  Extra* extra = Format::kHasExtra ? static_cast<Extra*>(row.extra) + span.begin : nullptr;
  each_element<Weight>(row.weight, span, [=](int i, Weight& weight) {
    Extra none{};
    body(i, weight, Format::kHasExtra ? extra[i] : none);
  });
}

// Lets `body` change the span's master weights.
template <class Body>
void update_weights(const TensorRow& row, Span span, const Noise* noise, Body body) {
  Block buffer;
  const bool direct = usable_in_place(row.weight);
  float* masters = direct ? in_place(row.weight, span) : buffer.data();
  const auto unless_direct = [&](auto convert) {
    if (!direct) dispatch_master(row.format, convert);
  };
  unless_direct([&]<class Format>(Format) {
    each_weight<Format>(row, span, [=](int i, auto weight, auto extra) {
      masters[i] = Format::join(weight, extra);
    });
  });
  body(masters);
  unless_direct([&]<class Format>(Format) {
    each_weight<Format>(row, span, [=](int i, auto& weight, auto& extra) {
      Format::split(masters[i], weight, extra, {Format::kStochastic ? noise[i].state : 0});
    });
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
