#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"

namespace shardstep::cpu {
namespace {

// Calls `body(line, element)` in the order of memory, with lines counted within the band.
template <class Body>
void each_in_band(const NeuronArgs& args, const Chunk& band, const NeuronMatrix& matrix,
                  Body body) {
  float* origin = static_cast<float*>(args.scratch) + matrix.origin;
  if (matrix.by_rows) {
    for (int line = 0; line < band.count; ++line) {
      float* row = origin + (band.begin + line) * matrix.pitch;
      for (std::int64_t i = 0; i < matrix.length; ++i) body(line, row[i]);
    }
    return;
  }
  for (std::int64_t i = 0; i < matrix.length; ++i) {
    float* row = origin + i * matrix.pitch + band.begin;
    for (int line = 0; line < band.count; ++line) body(line, row[line]);
  }
}

void measure_band(const NeuronArgs& args, const Chunk& band, const Neurons& own) {
  std::array<double, NeuronMatrix::kBandCols> squares{};
  each_in_band(args, band, own.matrix,
               [&](int line, double value) { squares[line] += value * value; });
  for (int line = 0; line < band.count; ++line)
    own.set_mean(band.begin + line, static_cast<float>(squares[line]));
}

void scale_band(const NeuronArgs& args, const Chunk& band, const Neurons& own) {
  std::array<float, NeuronMatrix::kBandCols> factors{};
  for (int line = 0; line < band.count; ++line) factors[line] = own.factor(band.begin + line);
  each_in_band(args, band, own.matrix, [&](int line, float& value) { value *= factors[line]; });
}

void each_band(const NeuronArgs& args, const auto& body) {
  parallel_for(args.bands.count, 8, [&](std::int64_t index) {
    const Chunk& band = args.bands.list[index];
    if (const Neurons own(args, band.item); own.active) body(args, band, own);
  });
}

void each_matrix(const NeuronArgs& args, const auto& body) {
  parallel_for(args.count, 8, [&](std::int64_t index) {
    if (const Neurons own(args, args.first + index); own.active) body(own);
  });
}

}  // namespace

void CpuBackend::normalise_neurons(const NeuronArgs& args, Stream /*stream*/) {
  each_band(args, measure_band);
  each_matrix(args, [](const Neurons& own) {
    NeuronSquares sums;
    for (std::int64_t line = 0; line < own.matrix.lines; ++line) own.add_line(line, sums);
    own.set_gain(sums);
  });
  each_band(args, scale_band);
}

void CpuBackend::store_variances(const NeuronArgs& args, Stream /*stream*/) {
  each_matrix(args, [](const Neurons& own) {
    for (std::int64_t line = 0; line < own.matrix.lines; ++line) own.store(line);
  });
}

}  // namespace shardstep::cpu
