#include "comm/handshake.hpp"

#include <algorithm>
#include <cstring>

#include "base/text.hpp"
#include "comm/link.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// Names in fields are quoted, so none holds these.
constexpr char kRefusal = '\1';
constexpr char kValue = '\2';
constexpr char kEnd = '\3';

// FNV-1a, since ranks may run different builds of the standard library.
std::int64_t digest(std::string_view text) {
  std::uint64_t hash = 0xCBF29CE484222325U;
  for (const char byte : text) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3U;
  return static_cast<std::int64_t>(hash);
}

// The label and value of the field that includes `position`.
std::pair<std::string, std::string> field_at(const std::string& text, std::size_t position) {
  if (position >= text.size()) return {"the end of the list", ""};
  const std::size_t begin = position == 0 ? 0 : text.rfind(kEnd, position - 1) + 1;
  const std::size_t middle = text.find(kValue, begin);
  return {text.substr(begin, middle - begin),
          text.substr(middle + 1, text.find(kEnd, middle) - middle - 1)};
}

std::string difference(const std::string& first, const std::string& other, std::size_t rank) {
  const auto position =
      static_cast<std::size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
  const auto [label, value] = field_at(first, position);
  const auto [other_label, other_value] = field_at(other, position);
  if (label != other_label)
    return cat("rank ", rank, " has ", other_label, " where rank 0 has ", label);
  return cat(label, " is ", other_value, " on rank ", rank, " but ", value,
             " on rank 0, expected the same");
}

}  // namespace

void Handshake::agree(const Fields& fields) const {
  std::string own = cat("the call", kValue, call_, kEnd);
  for (const auto& [label, value] : fields)
    own.append(label).append(1, kValue).append(value).append(1, kEnd);
  const std::vector<std::string> all = compare(std::move(own));
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].front() == kRefusal)
      throw ValueError(cat(call_, ": rank ", rank, " failed: ", all[rank].substr(1)));
  }
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all.front())
      throw ValueError(cat(call_, ": ", difference(all.front(), all[rank], rank)));
  }
}

void Handshake::refuse(std::string_view problem) const {
  try {
    compare(cat(kRefusal, problem));
  } catch (const CommunicationError&) {  // NOLINT(bugprone-empty-catch)
    // The caller is about to throw the problem itself, which says more.
  }
}

std::vector<std::string> Handshake::share(const std::string& own) const {
  agree({});
  std::vector<std::string> all = compare(own);
  all.resize(comm_->world_size(), own);
  return all;
}

std::vector<std::string> Handshake::compare(std::string own) const {
  const std::vector<std::int64_t> summaries = gather_words({std::ssize(own), digest(own)});
  if (std::equal(summaries.begin() + 2, summaries.end(), summaries.begin())) return {};
  std::int64_t longest = 0;
  for (std::size_t i = 0; i < summaries.size(); i += 2) longest = std::max(longest, summaries[i]);
  own.resize(longest);
  const std::string joined = gather_bytes(own);
  std::vector<std::string> all;
  for (std::size_t i = 0; i < summaries.size(); i += 2)
    all.push_back(joined.substr(i / 2 * longest, summaries[i]));
  return all;
}

std::vector<std::vector<Interval>> Handshake::gather(const std::vector<Interval>& own) const {
  std::vector<std::int64_t> words;
  for (const Interval& each : own) words.insert(words.end(), {each.start, each.stop});
  words = gather_words(words);
  std::vector<std::vector<Interval>> all(own.size());
  for (std::size_t i = 0; i < words.size() / 2; ++i)
    all[i % own.size()].push_back({words[2 * i], words[2 * i + 1]});
  return all;
}

std::vector<std::int64_t> Handshake::gather_words(const std::vector<std::int64_t>& own) const {
  if (own.empty()) return {};
  const std::string joined =
      gather_bytes({reinterpret_cast<const char*>(own.data()), own.size() * sizeof own[0]});
  std::vector<std::int64_t> all(own.size() * comm_->world_size());
  std::memcpy(all.data(), joined.data(), joined.size());
  return all;
}

std::string Handshake::gather_bytes(const std::string& own) const {
  const Device device = comm_->device();
  Transport& transport = comm_->usable(call_, device);
  Backend& backend = backend_for(device);
  std::string all(own.size() * comm_->world_size(), '\0');
  Communicator::Link& link = *comm_->level_->link;
  const std::int64_t own_at = round_up(std::ssize(all), 256);
  if (link.mailbox_bytes < own_at + std::ssize(own)) {
    link.mailbox = backend.allocate(own_at + std::ssize(own));
    link.mailbox_bytes = own_at + std::ssize(own);
  }
  const Flat local{advance(link.mailbox.get(), own_at), std::ssize(own), kUInt8, device};
  const Flat out{link.mailbox.get(), std::ssize(all), kUInt8, device};
  backend.transfer(local.data, own.data(), local.count, stream_);
  transport.all_gather(local, out, stream_);
  backend.synchronize(stream_);
  transport.check();
  backend.transfer(all.data(), out.data, out.count, stream_);
  backend.synchronize(stream_);
  return all;
}

}  // namespace shardstep
