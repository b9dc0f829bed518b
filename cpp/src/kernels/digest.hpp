// A tensor's digest, by which ranks compare what should be equal. It is the sum of a hash of each
// element, and so does not depend on the device, the strides or the order of the work.
#pragma once

#include <cstdint>

#include "kernels/noise.hpp"
#include "kernels/view.hpp"

namespace shardstep {

SHARDSTEP_INLINE std::uint64_t hash_at(std::int64_t index, std::uint64_t bits) {
  return scramble(static_cast<std::uint64_t>(index + 1) * kGoldenRatio + bits);
}

// Each of the parts sums a run of `part_size` elements.
struct DigestArgs {
  View view;
  std::int64_t count;
  std::int64_t width;  // An element's bytes.
  std::int64_t part_size;
  std::uint64_t* parts;  // On the host.

  SHARDSTEP_INLINE std::int64_t part_count() const { return (count + part_size - 1) / part_size; }

  // Of every `step`-th element of a part, from its `first`.
  SHARDSTEP_INLINE std::uint64_t sum(std::int64_t part, int first, int step) const {
    const std::int64_t begin = part * part_size;
    const std::int64_t end = begin + part_size < count ? begin + part_size : count;
    if (width == 1) return sum_words<std::uint8_t>(begin + first, end, step, 1);
    if (width == 2) return sum_words<std::uint16_t>(begin + first, end, step, 1);
    if (width == 4) return sum_words<std::uint32_t>(begin + first, end, step, 1);
    return sum_words<std::uint32_t>(begin + first, end, step, width / 4);
  }

 private:
  template <class Word>
  SHARDSTEP_INLINE std::uint64_t sum_words(std::int64_t begin, std::int64_t end, int step,
                                           std::int64_t words) const {
    const auto* data = static_cast<const Word*>(view.data);
    std::uint64_t total = 0;
    for (std::int64_t i = begin; i < end; i += step) {
      for (std::int64_t word = 0; word < words; ++word)
        total += hash_at(i * words + word, data[view.offset(i) * words + word]);
    }
    return total;
  }
};

}  // namespace shardstep
