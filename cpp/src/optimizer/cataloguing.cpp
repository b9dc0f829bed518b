#include "optimizer/cataloguing.hpp"

#include <map>
#include <unordered_map>

#include "comm/packing.hpp"
#include "rules/registry.hpp"

namespace shardstep {
namespace {

// What a rank lists, without its regions. Most ranks of a job have the same.
struct Listing {
  struct Group {
    Rule rule;
    Fields options;
  };
  struct Item {
    std::string name;
    std::string kind;
    Shape shape;
    std::size_t group = 0;
    bool unnamed = false;
  };

  std::vector<Group> groups;
  std::vector<Item> items;
  std::vector<int> ranks;  // Those that gave it.
};

std::string packed_listing(const ParamTable& params) {
  Packer pack;
  pack(params.rules().size(), params.trained().size());
  for (std::size_t group = 0; group < params.rules().size(); ++group) {
    Fields options;
    for (const bool structure : {true, false})
      describe(options, group, params.rules()[group], structure);
    pack_structure(pack, params.rules()[group]);
    pack(options);
  }
  for (const Param& param : params.trained()) {
    pack(param.name, cat(to_string(param.weight.dtype()), " ", shape_text(param.shape())),
         param.shape(), param.group, param.handling.unnamed);
  }
  return pack.bytes;
}

Listing unpacked_listing(std::string_view bytes) {
  Unpacker unpack{bytes};
  std::size_t groups = 0;
  std::size_t items = 0;
  unpack(groups, items);
  Listing listing;
  while (listing.groups.size() < groups) {
    listing.groups.push_back({unpack_structure(unpack), {}});
    unpack(listing.groups.back().options);
  }
  while (listing.items.size() < items) {
    Listing::Item& item = listing.items.emplace_back();
    unpack(item.name, item.kind, item.shape, item.group, item.unnamed);
  }
  return listing;
}

// A model has few shapes, so this is the distinct regions, and then each parameter's.
std::string packed_regions(const ParamTable& params) {
  std::vector<std::string> distinct;
  std::map<std::string, std::uint32_t> known;
  std::vector<std::uint32_t> places;
  for (const Param& param : params.trained()) {
    const Region region = param.region();
    Packer pack;
    pack(region.interval(), region.box().offset, region.box().size);
    const auto [found, fresh] = known.try_emplace(pack.bytes, distinct.size());
    if (fresh) distinct.push_back(pack.bytes);
    places.push_back(found->second);
  }
  Packer pack;
  pack(distinct, places);
  return pack.bytes;
}

Region unpacked_region(const Shape& shape, std::string_view bytes) {
  Interval interval;
  Box box;
  Unpacker{bytes}(interval, box.offset, box.size);
  return Region({shape, interval.start, interval.stop, box});
}

class Merger {
 public:
  Merger(std::string_view call, const std::vector<std::string>& listings,
         const std::vector<std::string>& regions)
      : call_(call), regions_(regions.size()) {
    std::unordered_map<std::string_view, std::size_t> known;
    for (int rank = 0; rank < std::ssize(listings); ++rank) {
      const auto [found, fresh] = known.try_emplace(listings[rank], listings_.size());
      if (fresh) listings_.push_back(unpacked_listing(listings[rank]));
      listings_[found->second].ranks.push_back(rank);
      Unpacker{regions[rank]}(regions_[rank].distinct, regions_[rank].places);
    }
  }

  Catalog merge(int self) {
    const std::vector<Mentions> all = mentions_by_name();
    refuse_unnamed(all.size());
    Catalog catalog;
    for (const Mentions& mentions : all) {
      for (const Mention& other : mentions) compare(mentions.front(), other);
      const Listing::Item& item = mentions.front().item();
      const Rule& rule = mentions.front().group().rule;
      Catalog::Entry entry{item.name, item.shape, rule, tiling_of(mentions)};
      entry.inverse_limit = row_of({}, rule, 0).inverse_limit;
      if (entry.tiling->members.size() > 1) entry.options = options_of(mentions);
      for (const Mention& each : mentions) {
        if (std::ranges::binary_search(each.listing->ranks, self)) entry.row = each.row;
      }
      catalog.entries.push_back(std::move(entry));
    }
    catalog.shared_options = static_cast<int>(options_.size());
    return catalog;
  }

 private:
  struct Mention {
    const Listing* listing;
    std::size_t row;

    const Listing::Item& item() const { return listing->items[row]; }
    const Listing::Group& group() const { return listing->groups.at(item().group); }
  };
  using Mentions = std::vector<Mention>;

  struct Regions {
    std::vector<std::string> distinct;
    std::vector<std::uint32_t> places;
  };

  std::vector<Mentions> mentions_by_name() const {
    std::unordered_map<std::string_view, std::size_t> known;
    std::vector<Mentions> all;
    for (const Listing& listing : listings_) {
      for (std::size_t row = 0; row < listing.items.size(); ++row) {
        const auto [found, fresh] = known.try_emplace(listing.items[row].name, all.size());
        if (fresh) all.emplace_back();
        all[found->second].push_back({&listing, row});
      }
    }
    return all;
  }

  void refuse_unnamed(std::size_t names) const {
    const auto has_all = [&](const Listing& each) { return each.items.size() == names; };
    if (std::ranges::all_of(listings_, has_all)) return;
    for (const Listing& listing : listings_) {
      const auto found = std::ranges::find(listing.items, true, &Listing::Item::unnamed);
      if (found == listing.items.end()) continue;
      throw ValueError(cat(call_, ": the ranks have different parameters, and ", quote(found->name),
                           " on rank ", listing.ranks.front(), " has no name to tell it by; ",
                           "pass named_parameters()"));
    }
  }

  void compare(const Mention& first, const Mention& other) const {
    const std::string name = quote(first.item().name);
    const auto refuse = [&](const std::string& label, const std::string& value,
                            const std::string& expected, const std::string& why) {
      throw ValueError(cat(call_, ": ", label, " is ", value, " on rank ",
                           other.listing->ranks.front(), " but ", expected, " on rank ",
                           first.listing->ranks.front(), ", expected the same", why));
    };
    if (other.item().kind != first.item().kind) {
      refuse("weight " + name, other.item().kind, first.item().kind,
             other.item().unnamed ? "; if they are two parameters, pass named_parameters()" : "");
    }
    const Fields& options = first.group().options;
    const auto [own, theirs] =
        std::ranges::mismatch(options, other.group().options, {}, &Fields::value_type::second,
                              &Fields::value_type::second);
    if (own != options.end()) refuse(theirs->first, theirs->second, own->second, " for " + name);
  }

  std::shared_ptr<const Tiling> tiling_of(const Mentions& mentions) {
    const Listing::Item& item = mentions.front().item();
    std::vector<std::pair<int, std::uint32_t>> places;
    for (const Mention& each : mentions) {
      for (const int rank : each.listing->ranks)
        places.emplace_back(rank, regions_[rank].places.at(each.row));
    }
    std::ranges::sort(places);
    std::shared_ptr<Tiling>& tiling = tilings_[{item.shape, places}];
    if (tiling) return tiling;
    tiling = std::make_shared<Tiling>();
    for (const auto& [rank, place] : places)
      tiling->add(rank, unpacked_region(item.shape, regions_[rank].distinct.at(place)));
    if (const auto fault = tiling_fault(item.shape, tiling->regions)) {
      throw ValueError(
          cat(call_, ": the ranks' shards of ", quote(item.name), " do not tile it: ", *fault));
    }
    return tiling;
  }

  int options_of(const Mentions& mentions) {
    std::vector<std::pair<std::ptrdiff_t, std::size_t>> groups;
    for (const Mention& each : mentions)
      groups.emplace_back(each.listing - listings_.data(), each.item().group);
    return options_.try_emplace(std::move(groups), options_.size()).first->second;
  }

  std::string_view call_;
  std::vector<Listing> listings_;
  std::vector<Regions> regions_;  // By rank.
  std::map<std::pair<Shape, std::vector<std::pair<int, std::uint32_t>>>, std::shared_ptr<Tiling>>
      tilings_;
  std::map<std::vector<std::pair<std::ptrdiff_t, std::size_t>>, int> options_;
};

}  // namespace

Catalog own_catalog(const ParamTable& params) {
  Catalog catalog;
  for (const Param& param : params.trained()) {
    const bool zero = param.placement == Placement::kZero;
    const Rule& rule = params.rules()[param.group];
    catalog.entries.push_back(
        {param.name, param.shape(), rule,
         zero ? Tiling::of_zero(param.shape(), param.bounds) : Tiling::of_one_rank(param.shape()),
         param.row, zero ? static_cast<int>(param.group) : Catalog::kUnshared,
         row_of({}, rule, 0).inverse_limit});
    catalog.shared_options = std::max(catalog.shared_options, catalog.entries.back().options + 1);
  }
  return catalog;
}

Catalog gather_catalog(std::string_view call, const ParamTable& params, const Handshake& handshake,
                       int rank) {
  const std::vector<std::string> listings = handshake.share(packed_listing(params));
  return Merger(call, listings, handshake.share(packed_regions(params))).merge(rank);
}

}  // namespace shardstep
