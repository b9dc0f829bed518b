// Takes a pass of a rule's kernels over state wherever that lies. Offloaded state is cut into
// pieces of whole chunks, and each piece is worked on in staging memory. Kernels also reach it
// where it lies, only more slowly, so whatever is not staged is still right.
//
// Each byte crosses the link once each way, except for what kernels reach in place: a Muon matrix
// with gaps between its rows, a gradient that is not row-major, a window's sums as they are added
// and measured, and Muon's momentum when a second pass packs it, as on shards or for a matrix of
// over 240 MiB without Hopper's kernel.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/norms.hpp"
#include "offload/ring.hpp"
#include "params/step_tables.hpp"

namespace shardstep {

// The arrays that a pass works on. Moments come with the gradient, if that is offloaded too.
enum class Cargo : std::uint8_t { kMoments, kMaster, kBoth };

// What the chunks of one item cover, in order.
struct Reach {
  std::int32_t row = 0;
  Interval elements{};  // Of the row's state.
  bool stays = false;   // Some item of this row has gaps, so the row is not staged.
};

// The items from `begin` to `end`. Between two calls of `land`, passes may share no state.
struct Pass {
  const ChunkList& chunks;
  std::span<const Reach> reaches;  // For each item.
  std::size_t begin;
  std::size_t end;
  Cargo cargo;
};

// Some of a pass's chunks, with the tables through which kernels find them now.
struct Load {
  Tables tables;
  Chunks chunks;
  std::size_t begin;  // The items that the chunks belong to.
  std::size_t end;
};

class Conveyor {
 public:
  using Work = std::function<void(const Load&)>;

  // For state that lies on the device.
  Conveyor() = default;
  // `params` and `tables` outlive it.
  Conveyor(const ParamTable& params, const StepTables& tables, const Memory& memory);

  // As an Updater's.
  void prepare(Stream stream);
  void finish();

  // Before a step's first pass.
  void begin(Stream stream);
  // Calls `work` on loads that make up the pass. `then` may only read the cargo. It is called on
  // whole items after their `work`, while they are still staged if they fit.
  void carry(const Pass& pass, const Tables& tables, Stream stream, const Work& work,
             const Work& then = {});
  // Later work on `stream` finds all state in its place.
  void land(Stream stream) const;

 private:
  using Widths = std::array<std::int64_t, kRowArrays>;  // The bytes of an element, or zero.

  // One row's elements in the next piece.
  struct Segment {
    StagedRow staged;
    Interval elements;
    Widths widths;
  };

  struct Staging {
    Backend* backend;
    std::int64_t budget;
    DeviceArray<View> gradients;
    DeviceArray<TensorRow> tensors;
    Ring ring;
  };

  Widths widths_of(const Reach& reach, Cargo cargo) const;
  bool has_room(const Reach& reach, std::int64_t bytes) const;
  void add(const Reach& reach, const Widths& widths);
  void carry_in_slices(const Pass& pass, std::size_t item, const Tables& tables, Stream stream,
                       const Work& work);
  void run_piece(Load load, Stream stream, const Work& work, const Work& then);
  void fetch_piece(Stream stream);

  const ParamTable* params_ = nullptr;
  const StepTables* tables_ = nullptr;
  std::unique_ptr<Staging> staging_;  // Under offload.
  std::vector<Widths> widths_;        // Of each row's state.
  std::vector<Segment> segments_;
  std::vector<std::optional<std::size_t>> segment_of_;  // By row.
  std::int64_t piece_bytes_ = 0;
};

}  // namespace shardstep
