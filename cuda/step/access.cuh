// How CUDA kernels reach tensors. A block takes a chunk, and each thread takes quads of four
// neighbouring elements. A quad's place is a Run where one vector access reaches it, and Lanes
// elsewhere. Both give a thread the same elements, so layout and alignment change no result.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/tables.hpp"
#include "runtime/cuda_backend.hpp"
#include "runtime/pack.cuh"

namespace shardstep::cuda {

inline constexpr int kQuadsPerThread = kChunkSize / kThreads / 4;

template <class T>
using Quad = Pack<T, 4>;

// Out of line, because its divisions would swell every kernel.
inline __device__ __noinline__ std::int64_t strided_offset(View view, std::int64_t index) {
  return view.offset(index);
}

// A straight run lies in a full chunk whose indices all follow from an offset, and tests nothing.
template <bool kIsStraight>
struct BasicRun {
  static constexpr bool kStraight = kIsStraight;

  std::int64_t begin;
  int count;  // Four, or none past the end of the chunk.

  __device__ static BasicRun at(std::int64_t begin, int left) {
    return {begin, kStraight || left > 0 ? 4 : 0};
  }

  template <class Mapping>
  __device__ BasicRun map(Mapping mapping) const {
    return {mapping(begin), count};
  }
  __device__ BasicRun in(const View& /*contiguous*/) const { return *this; }

  __device__ Quad<Noise> noise(const TensorRow& row, std::uint64_t key) const {
    const bool direct = kStraight || row.indices.contiguous();
    const auto at = row.origin + (direct ? begin : strided_offset(row.indices, begin));
    const Noise noise = Noise::of_quad(key, static_cast<std::uint32_t>(at >> 2));
    return {noise, noise.next(), noise.next().next(), noise.next().next().next()};
  }

  template <class T>
  __device__ Quad<T> load(const void* data) const {
    // As words, or narrow values would each take a register, and be waited for at once.
    using Words = std::conditional_t<sizeof(T) == 4, uint4,
                                     std::conditional_t<sizeof(T) == 2, uint2, std::uint32_t>>;
    const auto* words = reinterpret_cast<const Words*>(static_cast<const T*>(data) + begin);
    return cast_bits<Quad<T>>(count == 0 ? Words{} : *words);
  }

  template <class T>
  __device__ void store(void* data, const Quad<T>& quad) const {
    if (count != 0) *reinterpret_cast<Quad<T>*>(static_cast<T*>(data) + begin) = quad;
  }
};

using Run = BasicRun<false>;
using Straight = BasicRun<true>;

struct Lanes {
  static constexpr bool kStraight = false;

  std::int64_t index[4];
  int count;

  __device__ static Lanes at(std::int64_t begin, int left) {
    return {{begin, begin + 1, begin + 2, begin + 3}, left};
  }

  template <class Mapping>
  __device__ Lanes map(Mapping mapping) const {
    return {{mapping(index[0]), mapping(index[1]), mapping(index[2]), mapping(index[3])}, count};
  }
  __device__ Lanes in(const View& view) const {
    if (view.contiguous()) return *this;
    return map([&](std::int64_t i) { return strided_offset(view, i); });
  }

  __device__ Quad<Noise> noise(const TensorRow& row, std::uint64_t key) const {
    const Lanes logical = in(row.indices);
    const auto at = [&](int lane) { return Noise::at(key, row.origin + logical.index[lane]); };
    return {at(0), at(1), at(2), at(3)};
  }

  template <class T>
  __device__ Quad<T> load(const void* data) const {
    Quad<T> quad{};
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      if (lane < count) quad[lane] = static_cast<const T*>(data)[index[lane]];
    }
    return quad;
  }

  template <class T>
  __device__ void store(void* data, const Quad<T>& quad) const {
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      if (lane < count) static_cast<T*>(data)[index[lane]] = quad[lane];
    }
  }
};

// This thread's quad number `quad`.
template <class Place>
__device__ Place place_of(const Chunk& chunk, int quad) {
  const int offset = (quad * kThreads + static_cast<int>(threadIdx.x)) * 4;
  return Place::at(chunk.begin + offset, chunk.count - offset);
}

__device__ inline int quads_in(const Chunk& chunk) {
  return (chunk.count + 4 * kThreads - 1) / (4 * kThreads);
}

template <class T>
__device__ bool aligned(const T* data) {
  return reinterpret_cast<std::uintptr_t>(data) % sizeof(Quad<T>) == 0;
}

__device__ inline bool has_runs(const Chunk& chunk) { return (chunk.begin | chunk.count) % 4 == 0; }

// Given that it has runs.
__device__ inline bool is_straight(const Chunk& chunk, const TensorRow& row) {
  return chunk.count == kChunkSize && row.indices.contiguous();
}

template <class T>
__device__ bool has_runs(const View& view) {
  return view.contiguous() && aligned(static_cast<const T*>(view.data));
}

// Calls `body` with a value of the type of place to use.
template <class Body>
__device__ auto dispatch_place(bool runs, Body body) {
  return runs ? body(Run{}) : body(Lanes{});
}

// A quad of weights with their extra state, between a load and a store.
template <class Format, class Place>
class Weights {
 public:
  Weights() = default;
  __device__ Weights(const TensorRow& row, const Place& place)
      : place_(place),
        in_weight_(place.in(row.weight)),
        stored_(in_weight_.template load<Weight>(row.weight.data)) {
    if constexpr (Format::kHasExtra) extra_ = place.template load<Extra>(row.extra);
  }

  __device__ const Place& place() const { return place_; }
  __device__ float get(int lane) const { return Format::join(stored_[lane], extra_[lane]); }
  __device__ void set(int lane, float master, Noise noise) {
    Format::split(master, stored_[lane], extra_[lane], noise);
  }

  __device__ void store(const TensorRow& row) const {
    in_weight_.store(row.weight.data, stored_);
    if constexpr (Format::kHasExtra) place_.store(row.extra, extra_);
  }

 private:
  using Weight = typename Format::Weight;
  using Extra = typename Format::Extra;

  Place place_;
  Place in_weight_;
  Quad<Weight> stored_;
  Quad<Extra> extra_{};
};

}  // namespace shardstep::cuda
