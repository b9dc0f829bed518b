#include "rules/muon/neurons.hpp"

#include <utility>

namespace shardstep {
namespace {

// Where every member holds the whole tensor, each also owns its own copy of every matrix.
bool is_shared(const Job& job) {
  return job.tiling->holders.front().size() < job.tiling->members.size();
}

}  // namespace

std::size_t shared_lines(std::span<const Job> jobs) {
  std::size_t lines = 0;
  for (const Job& job : jobs) lines += job.normuon_beta && is_shared(job) ? job.matrix.lines() : 0;
  return lines;
}

struct NeuronNormaliser::Plan {
  Plan(std::span<const Job> jobs, const MuonRounds& rounds) {
    std::vector<std::optional<NeuronMatrix>> waiting(jobs.size());
    for (const bool among_ranks : {true, false}) {
      for (std::size_t i = 0; i < jobs.size(); ++i) {
        if (is_shared(jobs[i]) == among_ranks) waiting[i] = enter(jobs[i]);
      }
      if (among_ranks) shared = means;
    }
    for (const std::vector<MuonPlan::Place>& wave : rounds.owned) {
      for (const MuonPlan::Place& place : wave) {
        if (const auto matrix = std::exchange(waiting[place.job], {})) add_own(*matrix, place);
      }
      waves.push_back({std::ssize(matrices), std::ssize(bands)});
    }
    for (const std::optional<NeuronMatrix>& matrix : waiting) {
      if (matrix) matrices.push_back(*matrix);
    }
  }

  // Gives the job its means, and returns its row if this rank lists it.
  std::optional<NeuronMatrix> enter(const Job& job) {
    const bool listed = job.tensor != Param::kNoRow;
    if (!job.normuon_beta || !(listed || is_shared(job))) return std::nullopt;
    const Matrix& matrix = job.matrix;
    const std::int64_t first_mean = std::exchange(means, means + matrix.lines());
    if (!listed) return std::nullopt;
    return NeuronMatrix{.lines = matrix.lines(),
                        .length = matrix.by_rows ? matrix.cols : matrix.rows,
                        .first_line = matrix.first_line,
                        .first_mean = first_mean,
                        .average = Average::of(*job.normuon_beta),
                        .tensor = static_cast<std::int32_t>(job.tensor),
                        .by_rows = matrix.by_rows};
  }

  void add_own(NeuronMatrix matrix, const MuonPlan::Place& place) {
    matrix.origin = place.origin;
    matrix.pitch = place.pitch;
    const std::int64_t width = matrix.by_rows ? NeuronMatrix::kBandRows : NeuronMatrix::kBandCols;
    for (std::int64_t line = 0; line < matrix.lines; line += width) {
      bands.push_back({line, static_cast<std::int32_t>(matrices.size()),
                       static_cast<std::int32_t>(std::min(width, matrix.lines - line))});
    }
    matrices.push_back(matrix);
  }

  std::int64_t shared = 0;
  std::int64_t means = 0;
  std::vector<Start> waves{{0, 0}};
  std::vector<NeuronMatrix> matrices;
  std::vector<Chunk> bands;
};

NeuronNormaliser::NeuronNormaliser(Device device, std::span<const Job> jobs,
                                   const MuonRounds& rounds, Stream stream)
    : NeuronNormaliser(device, Plan(jobs, rounds), stream) {}

NeuronNormaliser::NeuronNormaliser(Device device, Plan plan, Stream stream)
    : device_(device),
      backend_(&backend_for(device)),
      shared_(plan.shared),
      waves_(std::move(plan.waves)),
      matrices_(*backend_, plan.matrices, stream),
      bands_(*backend_, plan.bands, stream),
      means_(*backend_, plan.means),
      gains_(*backend_, plan.matrices.size()) {}

void NeuronNormaliser::begin(Stream stream) const {
  if (shared_ > 0) backend_->clear(means_.data(), bytes_of<float>(shared_), stream);
}

void NeuronNormaliser::normalise(std::size_t wave, const Tables& tables, void* scratch,
                                 Stream stream) const {
  const Start from = waves_[wave];
  const Start to = waves_[wave + 1];
  if (from.matrix == to.matrix) return;
  backend_->normalise_neurons({{bands_.data() + from.band, to.band - from.band},
                               tables,
                               matrices_.data(),
                               from.matrix,
                               to.matrix - from.matrix,
                               means_.data(),
                               gains_.data(),
                               scratch},
                              stream);
}

void NeuronNormaliser::end(const std::optional<Communicator>& comm, const Tables& tables,
                           Stream stream) const {
  // Each copy of a matrix has an owner, so a sum would count it several times.
  if (comm && shared_ > 0)
    comm->all_reduce({means_.data(), shared_, kFloat32, device_}, Reduction::kMax, stream);
  if (matrices_.size() == 0) return;
  backend_->store_variances({{},
                             tables,
                             matrices_.data(),
                             0,
                             std::ssize(matrices_),
                             means_.data(),
                             gains_.data(),
                             nullptr},
                            stream);
}

}  // namespace shardstep
