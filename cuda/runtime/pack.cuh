// Neighbouring elements that a thread reaches in vector accesses.
#pragma once

namespace shardstep::cuda {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];

  __device__ T& operator[](int lane) { return values[lane]; }
  __device__ const T& operator[](int lane) const { return values[lane]; }

  // Packs of more than one element must be contiguous and aligned.
  __device__ static Pack& at(T* first) { return *reinterpret_cast<Pack*>(first); }
  __device__ static const Pack& at(const T* first) { return *reinterpret_cast<const Pack*>(first); }
};

}  // namespace shardstep::cuda
